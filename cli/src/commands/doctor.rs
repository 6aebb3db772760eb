//! `varve doctor`. A bundle has only what its checks and the listing commands print, and none of those prints a key.

use std::{
    env,
    fs::{self, File},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use nix::sys::{
    resource::{Resource, getrlimit},
    utsname::uname,
};
use serde_json::{Value, json};
use varve_probe::{Contents, OpenDevice};
use varve_proto::v1;
use varve_reactor::Reactor;

use super::health;
use crate::{Globals, client::Client, size};

const LISTINGS: [&str; 11] = [
    "status",
    "cluster list",
    "replica list",
    "node list",
    "device list",
    "group list",
    "pool list",
    "volume list",
    "snapshot list",
    "task list",
    "event list",
];
/// Enough for a few hundred hosts' queues.
const LEAST_FILES: u64 = 4096;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Also see whether a node could take this device, which is only read; repeatable
    #[arg(long = "device", value_name = "PATH")]
    devices: Vec<PathBuf>,
    /// Write the checks and the cluster's state to this new file, as JSON
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
}

enum Finding {
    Fine(String),
    /// It matters only for some uses of the machine.
    Warning(String),
    Failure(String),
}

use Finding::{Failure, Fine, Warning};

fn io_uring() -> Finding {
    Reactor::new().map_or_else(|error| Failure(error.to_string()), |_| Fine("a storage node can do its I/O".into()))
}

fn processor() -> Finding {
    varve_node::check_cpu().map_or_else(|error| Failure(error.to_string()), |()| Fine("it can compute parity".into()))
}

fn open_files() -> Finding {
    match getrlimit(Resource::RLIMIT_NOFILE) {
        Ok((_, most)) if most >= LEAST_FILES => Fine(format!("up to {most}")),
        Ok((_, most)) => {
            Warning(format!("up to {most}, and a node takes one for each queue of each host: raise the hard limit"))
        }
        Err(error) => Warning(error.to_string()),
    }
}

fn nvme_tcp(release: &str) -> Finding {
    let modules = Path::new("/lib/modules").join(release);
    let lists = |file: &str| fs::read_to_string(modules.join(file)).is_ok_and(|text| text.contains("/nvme-tcp.ko"));
    if Path::new("/sys/module/nvme_tcp").exists() || lists("modules.builtin") {
        Fine("it is loaded".into())
    } else if lists("modules.dep") {
        Fine("it is installed: `modprobe nvme-tcp` loads it".into())
    } else {
        Warning("this kernel lacks the module, so it cannot attach volumes".into())
    }
}

fn multipath() -> Finding {
    match fs::read_to_string("/sys/module/nvme_core/parameters/multipath").as_deref().map(str::trim) {
        Ok("Y") => Fine("volumes that are attached here fail over".into()),
        Ok(_) => Warning("it is off, so no volume would fail over: boot with nvme_core.multipath=Y".into()),
        Err(_) => Warning("nvme_core is not loaded, or is built without it".into()),
    }
}

fn device(path: &Path) -> Finding {
    let examine = |device: OpenDevice| Ok((device.contents()?, device.size_bytes()));
    match OpenDevice::open(path).and_then(examine) {
        Err(error) => Failure(error.to_string()),
        Ok((_, bytes)) if bytes < varve_format::MIN_DEVICE_BYTES => {
            Failure(format!("{} is too small", size::human(bytes)))
        }
        Ok((Contents::Blank, bytes)) => Fine(format!("it is blank and unused, with {}", size::human(bytes))),
        Ok((Contents::Foreign(what), _)) => Warning(match crate::label::read(path) {
            Ok(label) => format!("it is a device of Varve's, of the cluster {}", label.cluster),
            Err(_) => format!("it holds {what}"),
        }),
    }
}

fn cluster(globals: &Globals) -> Finding {
    if globals.config.is_none() && env::var_os("VARVE_CONFIG").is_none_or(|path| path.is_empty()) {
        return Warning("none is checked, since neither VARVE_CONFIG nor --config is set".into());
    }
    match Client::connect(globals).and_then(|client| client.status()) {
        Err(error) => Failure(format!("{error:#}")),
        Ok(status) => {
            let text = [&[health(status.health())], &status.problems[..]].concat().join("; ");
            match status.health() {
                v1::Health::Ok if status.problems.is_empty() => Fine(text),
                v1::Health::Ok | v1::Health::Degraded => Warning(text),
                _ => Failure(text),
            }
        }
    }
}

/// What the command prints, or why it fails.
fn listing(line: &str, globals: &Globals) -> Result<Value> {
    let mut command = Command::new(env::current_exe()?);
    command.args(line.split(' ')).arg("--output=json");
    command.args(globals.config.iter().flat_map(|path| ["--config".as_ref(), path.as_os_str()]));
    let output = command.args(globals.cluster.iter().map(|name| format!("--cluster={name}"))).output()?;
    Ok(serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| json!({"error": String::from_utf8_lossy(&output.stderr).trim()})))
}

fn write_bundle(path: &Path, checks: &[Value], globals: &Globals) -> Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let mut bundle = json!({"version": env!("CARGO_PKG_VERSION"), "checks": checks});
    for line in LISTINGS {
        bundle[line] = listing(line, globals)?;
    }
    Ok(file.write_all(format!("{bundle:#}\n").as_bytes())?)
}

pub(crate) fn run(args: &Args, globals: &Globals) -> Result<()> {
    let release = uname()?.release().to_string_lossy().into_owned();
    let mut findings = vec![
        ("kernel".to_owned(), Fine(release.clone())),
        ("io_uring".into(), io_uring()),
        ("processor".into(), processor()),
        ("open files".into(), open_files()),
        ("nvme-tcp".into(), nvme_tcp(&release)),
        ("NVMe multipath".into(), multipath()),
    ];
    findings.extend(args.devices.iter().map(|path| (path.display().to_string(), device(path))));
    findings.push(("cluster".into(), cluster(globals)));
    let row = |(check, finding): &(String, Finding)| match finding {
        Fine(detail) => json!({"check": check, "result": "ok", "detail": detail}),
        Warning(detail) => json!({"check": check, "result": "warning", "detail": detail}),
        Failure(detail) => json!({"check": check, "result": "failure", "detail": detail}),
    };
    let rows: Vec<_> = findings.iter().map(row).collect();
    globals.output.list(rows.clone(), &["check", "result", "detail"])?;
    if let Some(path) = &args.bundle {
        write_bundle(path, &rows, globals).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let failed: Vec<_> =
        findings.iter().filter(|(_, it)| matches!(it, Failure(_))).map(|(check, _)| &**check).collect();
    ensure!(failed.is_empty(), "these checks have failed: {}", failed.join(", "));
    Ok(())
}
