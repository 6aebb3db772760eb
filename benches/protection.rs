//! What backups and rounds of replication move, and how long they take, beside plain transfers to the same S3 server.

use std::{
    env::temp_dir,
    fs,
    path::Path,
    thread,
    time::{Duration, Instant, UNIX_EPOCH},
};

use crate::{
    can_run,
    harness::{Cluster, MIB, number, stdout},
    minio::{Minio, use_bucket},
    report::{Bound, Budgets, median, table},
    site::Network,
    tool,
};

const BYTES: u64 = 1024 * MIB;
/// As a backup's.
const OBJECT_BYTES: u64 = 4 * MIB;
const ROUNDS: usize = 3;
const PERCENTS: [u64; 2] = [1, 10];
const INTERVALS: u32 = 6;

fn seconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64()
}

fn fill(cluster: &Cluster, volume: &str) {
    cluster.volume(volume, &BYTES.to_string());
    cluster.bench(volume, &format!("--pattern write --block-size 128k --depth 16 --bytes {BYTES}"));
    cluster.settled(volume, BYTES);
}

fn change(cluster: &Cluster, percent: u64) {
    cluster.bench(
        "data",
        &format!(
            "--pattern randwrite --block-size 4k --depth 16 --bytes {}",
            (BYTES * percent / 100).next_multiple_of(4096)
        ),
    );
}

/// The seconds that curl takes to upload and to download as much, four objects at a time.
fn plain(minio: &Minio, dir: &Path) -> [f64; 2] {
    let (file, mut noise) = (tempfile::NamedTempFile::new_in(dir).unwrap(), vec![0; OBJECT_BYTES.try_into().unwrap()]);
    fastrand::fill(&mut noise);
    fs::write(&file, noise).unwrap();
    let curl = || {
        let mut command = minio.curl(&format!("/plain/[1-{}]", BYTES / OBJECT_BYTES));
        command.args(["--parallel", "--parallel-immediate", "--parallel-max", "4"]);
        command
    };
    let times = [
        seconds(|| _ = stdout(curl().arg("-T").arg(file.path()))),
        seconds(|| _ = stdout(curl().args(["-o", "/dev/null"]))),
    ];
    stdout(curl().args(["-X", "DELETE"]));
    times
}

/// `transfer` changes so many percent of the volume, and returns the seconds and the bytes of sending that.
fn add_increments(budgets: &mut Budgets, what: &str, full_seconds: f64, mut transfer: impl FnMut(u64) -> (f64, u64)) {
    for percent in PERCENTS {
        let runs: Vec<_> = (0..ROUNDS).map(|_| transfer(percent)).collect();
        let moved = runs.iter().map(|run| run.1).max().unwrap() as f64 * 100.0 / BYTES as f64;
        let time = median(runs.iter().map(|run| run.0).collect()) * 100.0 / full_seconds;
        budgets.add(
            &format!("{what} after a {percent}% change: % of the volume moved"),
            moved,
            Bound::AtMost(2.0 * percent as f64),
        );
        budgets.add(
            &format!("{what} after a {percent}% change: % of a full one's time"),
            time,
            Bound::AtMost(5.0 * percent as f64),
        );
    }
}

fn backups(cluster: &Cluster, dir: &Path, budgets: &mut Budgets) {
    let minio = Minio::start(&temp_dir());
    use_bucket(cluster, minio.port, "");
    let back_up = || {
        let mut task = serde_json::Value::Null;
        (seconds(|| task = cluster.json("backup create data --wait")), task)
    };
    let mut rounds = Vec::new();
    for round in 1..=ROUNDS {
        eprintln!("round {round} of full backups");
        let ([upload, download], (backup, task)) = (plain(&minio, dir), back_up());
        let id = task["backup"].as_str().unwrap();
        let restore = seconds(|| _ = cluster.json(&format!("backup restore {id} restored --wait")));
        rounds.push([upload, backup, download, restore]);
        cluster.json("volume delete restored");
        if round < ROUNDS {
            cluster.json(&format!("backup delete {id}"));
        }
    }
    let column = |index: usize| median(rounds.iter().map(|round| round[index]).collect());
    let mut speeds = table(&["Plain upload", "Backup", "Plain download", "Restore"]);
    speeds.add_row([0, 1, 2, 3].map(|index| format!("{:.0} MiB/s", (BYTES / MIB) as f64 / column(index))));
    println!("{speeds}\n");
    for (what, index) in [("Full backup, over a plain upload", 0), ("Restore, over a plain download", 2)] {
        budgets.add(
            what,
            median(rounds.iter().map(|round| round[index] / round[index + 1]).collect()),
            Bound::AtLeast(0.7),
        );
    }
    add_increments(budgets, "Backup", column(1), |percent| {
        change(cluster, percent);
        let (seconds, task) = back_up();
        (seconds, number(&task["done_bytes"]))
    });
}

fn now_millis() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_millis().try_into().unwrap()
}

fn replication(origin: &Cluster, target: &Cluster, budgets: &mut Budgets) {
    origin.invite(target, "link");
    target.invite(origin, "link");
    let set_interval =
        |interval| origin.json(&format!("replication policy set often --pair link --interval {interval} --keep 2"));
    let synced = || target.json("replication list")[0]["synced_unix_millis"].as_u64().unwrap_or(0);
    let link = format!("{}; {}; ct mark 1 counter", origin.mark_calls_to(target), target.mark_calls_to(origin));
    let round = |start: &dyn Fn()| {
        tool("nft", &[&format!("table inet link {{ chain out {{ type filter hook output priority 0; {link}; }}; }}")]);
        let began = now_millis();
        let seconds = seconds(|| {
            start();
            while synced() < began {
                thread::sleep(Duration::from_millis(if now_millis() - began < 1000 { 10 } else { 100 }));
            }
        });
        set_interval("1h");
        let counted = tool("nft", &["list ruleset"]);
        tool("nft", &["delete table inet link"]);
        (seconds, counted.rsplit_once("bytes ").unwrap().1.split_whitespace().next().unwrap().parse().unwrap())
    };
    eprintln!("replicating");
    set_interval("1h");
    let (full_seconds, _) = round(&|| _ = origin.json("replication enable data --policy often"));
    println!("The first round of replication: {:.0} MiB/s\n", (BYTES / MIB) as f64 / full_seconds);
    add_increments(budgets, "Round", full_seconds, |percent| {
        change(origin, percent);
        thread::sleep(Duration::from_secs(1));
        round(&|| _ = set_interval("1s"))
    });

    eprintln!("keeping an interval of 10 s");
    round(&|| _ = set_interval("1s"));
    set_interval("10s");
    let (mut moments, mut lag) = (vec![synced()], 0);
    for _ in 0..INTERVALS * 10 {
        let began = Instant::now();
        change(origin, 1);
        moments.push(synced());
        lag = lag.max(now_millis() - moments[moments.len() - 1]);
        thread::sleep(Duration::from_secs(1).saturating_sub(began.elapsed()));
    }
    let gap = moments.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap().max(lag.saturating_sub(10_000));
    budgets.add(
        "With 1% changed each second: most seconds between rounds of 10 s",
        gap as f64 / 1e3,
        Bound::AtMost(10.5),
    );
    budgets.add("And the most lag, in seconds", lag as f64 / 1e3, Bound::AtMost(20.0));
}

pub(crate) fn run(dir: &Path) {
    const LAB: &str = "the benchmark of backups";
    let Some(_network) = can_run(LAB, &["minio", "curl", "nft"], "/proc/self").then(|| Network::enter(LAB)).flatten()
    else {
        return;
    };
    let (mut budgets, start) = (Budgets::new(), || Cluster::start_in_own_group(dir, "--device-size 1536Mi"));
    let origin = start();
    fill(&origin, "data");
    println!("Backups and replication of {} MiB:\n", BYTES / MIB);
    backups(&origin, dir, &mut budgets);
    replication(&origin, &start(), &mut budgets);
    println!("{budgets}\n");
}
