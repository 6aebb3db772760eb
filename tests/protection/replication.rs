//! Two clusters, each with a control plane and an authority of its own.

use std::{env::temp_dir, time::SystemTime};

use serde_json::{Value, json};

use super::{found_in, runbook, text};
use crate::{
    can_run,
    harness::{Cluster, HOST, MIB, number, stdout, wait_until},
    host::{Host, is_refused},
    ledger::Ledger,
    site::Network,
    tool,
};

struct Sites {
    origin: Cluster,
    target: Cluster,
    _network: Network,
}

impl Sites {
    /// They have the pair `link`, and the origin has the policy `often`.
    fn start() -> Option<Self> {
        const LAB: &str = "the replication lab";
        let network = can_run(LAB, &["nft"], "/proc/self/ns/net").then(|| Network::enter(LAB)).flatten()?;
        let [origin, target] = [(); 2].map(|()| Cluster::start_in_own_group(&temp_dir(), "--device-size 256Mi"));
        origin.invite(&target, "link");
        assert!(target.refusal("pair check link").contains("pair"));
        target.invite(&origin, "link");
        assert_eq!(origin.json("pair check link")["cluster_id"], target.json("cluster list")[0]["id"]);
        origin.json("replication policy set often --pair link --interval 1s --keep 3");
        Some(Self { origin, target, _network: network })
    }

    /// Once so many more bytes have passed between the sites, all vanish.
    fn cut_after(&self, bytes: u64) {
        let (there, back) = (self.origin.mark_calls_to(&self.target), self.target.mark_calls_to(&self.origin));
        self.drop_marked(&format!("{there}; {back}; ct mark 1 quota over {bytes} bytes"));
    }

    /// The last rule picks the packets that vanish.
    fn drop_marked(&self, rules: &str) {
        tool(
            "nft",
            &[&format!(
                "table inet link {{ chain out {{ type filter hook output priority 0; {rules} counter drop; }}; }}"
            )],
        );
    }

    fn await_cut(&self) {
        wait_until("the link is cut", || !tool("nft", &["list ruleset"]).contains("counter packets 0 "));
    }

    fn mend(&self) {
        tool("nft", &["delete table inet link"]);
    }
}

fn copy(cluster: &Cluster, volume: &str) -> Value {
    let listed = cluster.json("replication list");
    listed.as_array().unwrap().iter().find(|it| it["volume"] == volume).cloned().unwrap_or_default()
}

fn await_side(cluster: &Cluster, volume: &str, side: &str) {
    wait_until(&format!("{volume} is {side}"), || copy(cluster, volume)["side"] == side);
}

/// Waits until the copy has all that has been written so far.
fn await_round(cluster: &Cluster, volume: &str) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis();
    wait_until("a round arrives", || {
        copy(cluster, volume)["synced_unix_millis"].as_u64().is_some_and(|at| u128::from(at) > now)
    });
}

fn unpublish(cluster: &Cluster, volume: &str) {
    cluster.json(&format!("volume unpublish {volume} --host-nqn {HOST}"));
}

fn snapshots(cluster: &Cluster) -> Vec<String> {
    cluster.json("snapshot list").as_array().unwrap().iter().map(|it| text(&it["name"])).collect()
}

#[test]
fn a_lost_site_fails_over_comes_back_fenced_and_takes_its_volume_back_by_the_changes_alone() {
    let Some(sites) = Sites::start() else { return };
    let Sites { origin, target, .. } = &sites;
    let publication = origin.volume("data", "64M");
    let mut data = Ledger::fill(publication.clone(), 32 * MIB);
    sites.cut_after(10 * MIB);
    origin.json("replication enable data --policy often");
    sites.await_cut();
    assert!(target.refusal("replication failover data").contains("has not received a whole round"));
    sites.mend();
    data.under_load(|_| (0..4).for_each(|_| await_round(target, "data")));
    data.discard(20 * MIB..22 * MIB);
    await_round(target, "data");
    wait_until("three rounds are kept", || snapshots(target).len() == 3);
    assert!(target.refusal(&format!("volume publish data --host-nqn {HOST}")).contains("is a replica"));
    assert!(target.refusal("replication promote data").contains("may lack writes"));

    // The site is lost while half of a round has arrived.
    origin.json("replication policy set often --pair link --interval 1h");
    wait_until("no round is under way", || snapshots(origin).len() == 1);
    let mut stranded = data.clone();
    stranded.rewrite(0..8192);
    sites.cut_after(16 * MIB);
    origin.json("replication policy set often --pair link --interval 1s");
    sites.await_cut();
    origin.kill_all();
    runbook::follow("A site is lost", &target.command(""), &[("PAIR", "link")]);
    let mut data = found_in(target, "data", &data);
    data.rewrite((0..8192).step_by(100));
    assert_eq!(target.json("replication failover data"), json!([{"volume": "data", "result": "skipped"}]));

    // It returns, and its host writes on until it hears.
    origin.restart();
    stranded.rewrite([7]);
    sites.mend();
    await_side(origin, "data", "deposed");
    wait_until("its host is cut off", || is_refused(&publication, HOST));
    data.check_every_block();

    let said = target.refusal("replication failback data --timeout 1");
    assert!(said.contains("waits for"), "{said}");
    await_side(origin, "data", "secondary");
    data.rewrite([9]);
    unpublish(target, "data");
    runbook::follow("The site is back", &target.command(""), &[("PAIR", "link")]);
    let mut data = found_in(origin, "data", &data);
    let diverged = snapshots(origin).into_iter().find(|name| name.contains(".diverged.")).unwrap();
    origin.json(&format!("volume create stranded --from-snapshot {diverged}"));
    found_in(origin, "stranded", &stranded);

    // A planned move and its return each have the last write, and send far less than the volume.
    sites.cut_after(4 * MIB);
    for (from, to, command) in [(origin, target, "migrate"), (target, origin, "failback")] {
        data.rewrite((0..8192).step_by(200));
        unpublish(from, "data");
        origin.json(&format!("replication {command} --policy often --timeout 600"));
        data = found_in(to, "data", &data);
        await_side(from, "data", "secondary");
    }
    sites.mend();

    // A demoted copy that has not heard of the other's promotion cannot take its place back.
    unpublish(origin, "data");
    origin.json("replication demote data --timeout 600");
    sites.drop_marked(&format!("{}; ct mark 1", target.mark_calls_to(origin)));
    target.json("replication promote data");
    assert!(origin.refusal("replication promote data").contains("has been promoted meanwhile"));
    found_in(target, "data", &data);
    sites.mend();
    origin.json("replication failback data --force --timeout 600");
    let data = found_in(origin, "data", &data);
    origin.json("replication disable data --delete-standby");
    assert_eq!(target.json("status")["volumes"], 0);
    data.check_every_block();
}

#[test]
fn a_group_arrives_as_of_one_moment_though_heads_and_control_planes_die() {
    const VOLUMES: [&str; 2] = ["log", "table"];
    let Some(sites) = Sites::start() else { return };
    let Sites { origin, target, .. } = &sites;
    let publications = VOLUMES.map(|name| {
        origin.json(&format!("volume create {name} --size 16M --encrypt"));
        origin.json(&format!("replication enable {name} --policy often --group shop"));
        origin.json(&format!("volume publish {name} --host-nqn {HOST}"))
    });
    let block = |count: u64| count.to_le_bytes().repeat(512);
    let is_done = std::sync::atomic::AtomicBool::new(false);
    std::thread::scope(|scope| {
        // Each count is in the log before it is in the table.
        scope.spawn(|| {
            let hosts = publications.each_ref().map(|it| Host::connect(it, HOST).unwrap());
            for count in (1..).take_while(|_| !is_done.load(std::sync::atomic::Ordering::Relaxed)) {
                hosts.iter().for_each(|host| host.write(0, &block(count)).unwrap());
            }
        });
        let outcome = std::panic::catch_unwind(|| {
            for cluster in [origin, target] {
                await_round(target, "log");
                cluster.kill(&text(&cluster.json("volume show log")["head"]));
                await_round(target, "log");
                cluster.kill("control-plane");
                cluster.restart();
            }
            await_round(target, "table");
            sites.cut_after(0);
            target.json("replication failover log");
        });
        is_done.store(true, std::sync::atomic::Ordering::Relaxed);
        outcome.unwrap();
    });
    let [log, table] = VOLUMES.map(|name| {
        let host = Host::connect(&target.json(&format!("volume publish {name} --host-nqn {HOST}")), HOST).unwrap();
        u64::from_le_bytes(host.read(0..4096).unwrap()[..8].try_into().unwrap())
    });
    assert!(table > 0 && (table..=table + 1).contains(&log), "{log} and {table}");

    wait_until("the origin says what is wrong", || !copy(origin, "log")["trouble"].is_null());
    let token = format!(
        "authorization: Bearer {}",
        std::fs::read_to_string(origin.dir().join("monitor-token")).unwrap().trim()
    );
    let url = format!("http://127.0.2.1:{}/metrics", origin.ports().start);
    let metrics = tool("curl", &["-fsS", "--noproxy", "*", "-H", &token, &url]);
    let lags: Vec<_> = metrics.lines().filter(|line| line.starts_with("varve_replication_lag_seconds{")).collect();
    assert!(
        lags.len() == 2 && lags.iter().all(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap() >= 1.0),
        "{lags:?}"
    );
    assert!(number(&copy(origin, "log")["lag_seconds"]) >= 1);

    // An invitation lets its holder replicate, and nothing else.
    for line in ["volume list", "volume delete log --force", "key show", "replication promote log --force"] {
        let output = origin.command(line).env("VARVE_CONFIG", origin.dir().join("invitation")).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && said.contains("may not"), "{line}: {said}");
    }
    assert!(!stdout(&mut origin.command("pair list -o json")).contains("PRIVATE KEY"));
}
