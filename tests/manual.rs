//! The commands in the README and docs/, as they are written.

use std::{env, fs, path::Path, process::Command};

use crate::harness::{Cluster, VARVE, stdout};

/// `page` is a path from the repository's root.
pub(crate) fn read(page: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(page)).unwrap()
}

pub(crate) fn shell_blocks(text: &str) -> impl Iterator<Item = &str> {
    text.split("```sh\n").skip(1).map(|block| block.split_once("```").unwrap().0)
}

/// In the folder and environment of `like`.
pub(crate) fn shell(script: &str, like: &Command) -> Command {
    let path = format!("{}:{}", Path::new(VARVE).parent().unwrap().display(), env::var("PATH").unwrap());
    let mut shell = Command::new("bash");
    shell.args(["-euo", "pipefail", "-c", script]).env("PATH", path);
    shell.envs(like.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell.current_dir(like.get_current_dir().unwrap_or(&env::temp_dir()));
    shell
}

/// Returns what it printed.
pub(crate) fn run(script: &str, like: &Command, given: &[(&str, &str)]) -> String {
    stdout(shell(script, like).envs(given.iter().copied()))
}

#[test]
fn the_examples_for_one_cluster_work_one_after_another() {
    let cluster = Cluster::start(&env::temp_dir(), None, "--nodes 6 --device-size 1Gi");
    let follow = |page, beginning| {
        let text = read(page);
        run(shell_blocks(&text).find(|block| block.starts_with(beginning)).unwrap(), &cluster.command(""), &[])
    };
    assert!(follow("README.md", "varve status").contains("nvme connect"));
    cluster.json("volume delete data --force");

    follow("docs/encryption.md", "varve volume create");
    assert_eq!(cluster.json("key show")["schedule"], "0 3 * * SUN");
    follow("docs/snapshots.md", "varve snapshot create");
    assert_eq!(cluster.json("volume show data")["scheme"], "4+2");
    follow("docs/services.md", "varve pool create");
    assert_eq!(cluster.json("volume show orders")["pool"], "shop");

    fs::create_dir(cluster.dir().join("backups")).unwrap();
    cluster.json(&format!("backup store set --folder {}", cluster.dir().join("backups").display()));
    follow("docs/backup.md", "varve backup policy");
    assert_eq!(cluster.json("volume show data")["backup_policies"][0], "tiered");

    cluster.json("volume create scratch --size 1Gi");
    assert!(follow("docs/nvme.md", "varve bench").contains("iops"));
}
