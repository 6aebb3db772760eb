//! Running LVM's commands so that they leave Varve's own volumes alone.
//!
//! Each command reads every block device that its filter lets through. One that this agent exports to its own machine
//! would wait for the agent while that starts, and so the two would wait for each other.

use std::fs;

use tonic::Status;

use crate::pool::run;

use varve_node::raw::MODEL;

fn attached_volumes() -> Vec<String> {
    let is_ours =
        |disk: &fs::DirEntry| fs::read_to_string(disk.path().join("device/model")).is_ok_and(|it| it.trim() == MODEL);
    let disks = fs::read_dir("/sys/block").into_iter().flatten().flatten();
    disks.filter(is_ours).filter_map(|disk| disk.file_name().into_string().ok()).collect()
}

/// `setting` is the machine's own, as lvmconfig prints it.
fn filter(setting: &str, rejected: &[String]) -> String {
    let own = setting.trim().trim_start_matches("global_filter=");
    let own = own.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(own);
    // It would let a device in by another of its names. What no pattern matches is let in anyway.
    let own = [r#""a|.*|""#, r#""a/.*/""#].into_iter().find_map(|all| own.strip_suffix(all)).unwrap_or(own);
    let rejections = rejected.iter().map(|name| format!(r#""r|^/dev/{name}(p[0-9]+)?$|""#));
    let patterns = rejections.chain([own.trim_end_matches(',').into()]).filter(|it| !it.is_empty());
    format!("devices/global_filter=[{}]", patterns.collect::<Vec<_>>().join(","))
}

/// Returns what it printed. Times are in Unix seconds.
pub(super) async fn lvm(arguments: &[&str]) -> Result<String, Status> {
    let (mut config, rejected) = (r#"--config=report/time_format="%s" "#.to_owned(), attached_volumes());
    if !rejected.is_empty() {
        config += &filter(&run("lvm", &["lvmconfig", "--typeconfig=full", "devices/global_filter"]).await?, &rejected);
    }
    run("lvm", &[arguments, &[&config]].concat()).await
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_machines_own_filter_stays_in_force() {
        for (setting, rest) in [
            (r#"["a|.*|"]"#, ""),
            (r#""a/.*/""#, ""),
            (r#"["r|/dev/sd[a-c]|","a|.*|"]"#, r#","r|/dev/sd[a-c]|""#),
            (r#"["a|/dev/md0|","r|.*|"]"#, r#","a|/dev/md0|","r|.*|""#),
        ] {
            let filter = super::filter(&format!("global_filter={setting}\n"), &["nvme1n1".into()]);
            assert_eq!(filter, format!(r#"devices/global_filter=["r|^/dev/nvme1n1(p[0-9]+)?$|"{rest}]"#));
        }
    }
}
