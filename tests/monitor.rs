//! What a cluster shows: metrics as Prometheus's own tool judges them, the web page in Chromium, `top` and `doctor`.

use std::{
    collections::BTreeSet,
    fs,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    path::Path,
    process::Command,
};

use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use crate::{
    can_run,
    harness::{Cluster, HOST, MIB, number, stdout, wait_until},
    host::{Host, noise},
    kubernetes::lab::{ROOT, text},
    ledger::Ledger,
    site::Network,
    tool,
};

/// It ends up in the devices' paths.
const MARKUP: &str = r#"<img src=x onerror="document.title='run'">\"#;

struct Ports {
    /// The control plane's URL.
    page: String,
    token: String,
}

impl Ports {
    fn node(&self, name: &str) -> String {
        self.page.replace("127.0.2.1", &format!("127.1.0.{}", name.strip_prefix("node-").unwrap()))
    }

    /// The status, and the body.
    fn get(&self, url: &str, token: &str) -> (u16, String) {
        let header = format!("Authorization: Bearer {token}");
        let mut body = tool("curl", &["-sS", "--noproxy", "*", "-H", &header, "-w", "%{http_code}", url]);
        (body.split_off(body.len() - 3).parse().unwrap(), body)
    }

    fn metrics(&self, daemon: &str) -> String {
        let (status, body) = self.get(&format!("{daemon}metrics"), &self.token);
        assert_eq!(status, 200, "{body}");
        body
    }

    fn page_in_chromium(&self, dir: &Path, fragment: &str) -> String {
        let flags = "--headless --no-sandbox --disable-gpu --no-first-run --no-proxy-server --disable-background-networking \
                     --disable-component-update --virtual-time-budget=5000 --dump-dom";
        let mut command = Command::new("chromium");
        stdout(command.args(flags.split_whitespace()).env("HOME", dir).arg(format!("{}{fragment}", self.page)))
    }
}

fn sample(metrics: &str, name: &str, label: &str) -> Option<f64> {
    let line = metrics.lines().find(|line| line.starts_with(&format!("{name}{{")) && line.contains(label))?;
    line.rsplit(' ').next()?.parse().ok()
}

fn only_health_is_open(ports: &Ports) {
    for daemon in [ports.page.clone(), ports.node("node-1")] {
        let status = |path: &str, token: &str| ports.get(&format!("{daemon}{path}"), token).0;
        assert_eq!([status("healthz", ""), status("readyz", ""), status("absent", &ports.token)], [200, 200, 404]);
        assert_eq!([status("metrics", ""), status("overview", ""), status("metrics", &ports.token[1..])], [401; 3]);
    }
}

/// The bystander connects first, so it is the first to go if the crowd is only got rid of by the deadline.
fn a_silent_crowd_displaces_only_its_own(ports: &Ports) {
    let port: SocketAddr = ports.page.trim_start_matches("http://").trim_end_matches('/').parse().unwrap();
    wait_until("the bystander is answered", || {
        let mut bystander = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        bystander.bind(&SocketAddr::from(([127, 9, 9, 9], 0)).into()).unwrap();
        bystander.connect(&port.into()).unwrap();
        let mut crowd: Vec<_> = (0..100).map(|_| TcpStream::connect(port).unwrap()).collect();
        assert_eq!(crowd[0].read(&mut [0]).unwrap_or(0), 0);
        let mut answer = String::new();
        _ = bystander.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").and_then(|()| bystander.read_to_string(&mut answer));
        answer.ends_with("ok\n")
    });
}

fn every_command_is_counted(cluster: &Cluster, ports: &Ports) {
    let host = Host::connect(&cluster.volume("counted", "64M"), HOST).unwrap();
    (0..7).for_each(|block| host.write(block * 4096, &noise(block, 4096)).unwrap());
    (0..3).for_each(|_| drop(host.read(0..8192).unwrap()));
    let head = ports.node(text(&cluster.json("volume show counted")["head"]));
    let figures = || {
        let (metrics, of) = (ports.metrics(&head), |op: &str| format!("volume=\"counted\",op=\"{op}\""));
        let names = ["varve_volume_latency_seconds_count", "varve_volume_bytes_total"];
        [of("write"), of("read")].map(|label| names.map(|name| sample(&metrics, name, &label)))
    };
    wait_until("the counts show", || figures() == [[Some(7.0), Some(28672.0)], [Some(3.0), Some(24576.0)]]);
}

/// The metrics of another control plane, which has backed a volume up and replicated it.
fn with_protection(dir: &Path) -> String {
    let [origin, target] =
        [(); 2].map(|()| Cluster::start(&std::env::temp_dir(), None, "--nodes 1 --stripe 1+0 --device-size 256Mi"));
    origin.invite(&target, "link");
    target.invite(&origin, "link");
    stdout(origin.command("backup store set --folder").arg(dir));
    for line in [
        "volume create data --size 1M",
        "backup policy set daily --schedule 1d,1",
        "backup policy attach daily data",
        "replication policy set often --pair link",
        "replication enable data --policy often",
    ] {
        origin.json(line);
    }
    let token = fs::read_to_string(origin.dir().join("monitor-token")).unwrap().trim().into();
    let ports = Ports { page: format!("http://127.0.2.1:{}/", origin.ports().start), token };
    let shows = |name| sample(&ports.metrics(&ports.page), name, "").is_some();
    wait_until("both are done", || shows("varve_backup_age_seconds") && shows("varve_replication_lag_seconds"));
    ports.metrics(&ports.page)
}

fn the_rules_and_the_dashboard_use_what_is_exported(cluster: &Cluster, ports: &Ports, dir: &Path) {
    let (folder, head) =
        (format!("{ROOT}/deploy/monitoring"), ports.node(text(&cluster.json("volume show counted")["head"])));
    let exported = [ports.metrics(&ports.page), ports.metrics(&head), with_protection(dir)];
    for metrics in &exported {
        fs::write(dir.join("metrics"), metrics).unwrap();
        stdout(Command::new("promtool").args(["check", "metrics"]).stdin(fs::File::open(dir.join("metrics")).unwrap()));
    }
    tool("promtool", &["test", "rules", &format!("{folder}/alerts.test.yaml")]);
    tool("promtool", &["check", "config", "--syntax-only", &format!("{folder}/prometheus.yaml")]);
    let [alerts, dashboard] =
        ["alerts.yaml", "dashboard.json"].map(|it| fs::read_to_string(format!("{folder}/{it}")).unwrap());
    let words = [&alerts, &dashboard].into_iter().flat_map(|it| it.split(|c: char| c != '_' && !c.is_alphanumeric()));
    let used: BTreeSet<_> = words.filter(|word| word.starts_with("varve_")).collect();
    let is_exported =
        |name: &str| exported.iter().flat_map(|it| it.lines()).any(|line| line.split(['{', ' ']).next() == Some(name));
    assert!(used.len() > 20);
    assert_eq!(used.into_iter().find(|name| !is_exported(name)), None);

    let panels = serde_json::from_str::<Value>(&dashboard).unwrap()["panels"].take();
    let targets = panels.as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |(number, target): (u32, &Value)| json!({"record": format!("q{number}"), "expr": text(&target["expr"]).replace("$__rate_interval", "1m")});
    let rules = json!({"groups": [{"name": "panels", "rules": (0..).zip(targets).map(rule).collect::<Vec<_>>()}]});
    fs::write(dir.join("panels.yaml"), rules.to_string()).unwrap();
    stdout(Command::new("promtool").args(["check", "rules"]).arg(dir.join("panels.yaml")));
}

fn the_page_and_top_show_the_load(cluster: &Cluster, ports: &Ports, dir: &Path) {
    wait_until("top shows the load", || {
        let busiest = cluster.json("top")["volumes"][0].take();
        busiest["name"] == "busy" && number(&busiest["writes"]) > 0 && busiest["read_us"].is_number()
    });
    let page = ports.page_in_chromium(dir, &format!("#token={}", ports.token));
    for expected in
        ["Cluster dev", r#"<span class="good">ok</span>"#, "<td>busy</td>", "<td>node-4</td>", "<title>Varve</title>"]
    {
        assert!(page.contains(expected), "{expected}: {page}");
    }
    assert!(page.contains("&lt;img src=x onerror=") && !page.contains("<img"), "{page}");
    let line = page.split(r#"<polyline class="writes" points=""#).nth(1).unwrap().split('"').next().unwrap();
    assert!(line.split(' ').count() >= 2, "the chart does not follow: {line}");
    let refused = ports.page_in_chromium(dir, "#token=wrong");
    assert!(refused.contains("that is not the token") && !refused.contains("node-4"), "{refused}");
}

fn a_stopped_node_is_alive_and_not_ready(cluster: &Cluster, ports: &Ports) {
    wait_until("a node can be spared", || cluster.command("node stop node-4").output().unwrap().status.success());
    wait_until("it has stopped", || cluster.json("node show node-4")["state"] == "stopped");
    assert_eq!(
        ["healthz", "readyz"].map(|path| ports.get(&format!("{}{path}", ports.node("node-4")), "").0),
        [200, 503]
    );
    let metrics = ports.metrics(&ports.page);
    assert_eq!(
        ["varve_node_online", "varve_node_stopped"].map(|it| sample(&metrics, it, "node-4")),
        [Some(0.0), Some(1.0)]
    );
    assert_eq!(sample(&metrics, "varve_cluster_health", "degraded"), Some(1.0));
    assert!(cluster.refusal("node stop node-3").contains("with node-4 down"));
}

fn a_bundle_has_the_state_and_no_secret(cluster: &Cluster, ports: &Ports, dir: &Path) {
    cluster.json("volume create secret --size 16M --encrypt --dhchap");
    let published = cluster.json(&format!("volume publish secret --host-nqn {HOST}"));
    assert!(published.to_string().contains("DHHC-1:"));
    let (path, in_use) = (dir.join("bundle.json"), cluster.dir().join("node-1/device-0.img"));
    let output = cluster.command("doctor --bundle").arg(&path).arg("--device").arg(in_use).output().unwrap();
    assert!(!output.status.success() && String::from_utf8(output.stdout).unwrap().contains("by another process"));
    let bundle = fs::read_to_string(path).unwrap();
    assert!(["DHHC-1:", "PRIVATE KEY", &ports.token].iter().all(|secret| !bundle.contains(secret)));
    let bundle: Value = serde_json::from_str(&bundle).unwrap();
    assert_eq!(bundle.as_object().unwrap().values().find(|it| it.get("error").is_some()), None);
    assert_eq!([&bundle["status"]["health"], &bundle["checks"][1]["result"]], ["degraded", "ok"]);
    assert_eq!(bundle["volume list"].as_array().unwrap().len(), 3);
}

#[test]
fn a_cluster_shows_what_it_does_to_those_with_its_token() {
    const LAB: &str = "the monitoring lab";
    let can = can_run(LAB, &["curl", "promtool", "chromium"], "/proc/self");
    // The browser has no way out of it.
    let Some(_network) = can.then(|| Network::enter(LAB)).flatten() else { return };
    let (parent, dir) = (TempDir::with_prefix(MARKUP).unwrap(), TempDir::with_prefix("varve-").unwrap());
    let cluster = Cluster::start(parent.path(), None, "--device-size 256Mi");
    let started: Value = serde_json::from_str(&stdout(cluster.command("dev up -o json").arg(cluster.dir()))).unwrap();
    let token = fs::read_to_string(cluster.dir().join("monitor-token")).unwrap().trim().into();
    let ports = Ports { page: text(&started["page"]).into(), token };

    only_health_is_open(&ports);
    a_silent_crowd_displaces_only_its_own(&ports);
    every_command_is_counted(&cluster, &ports);
    the_rules_and_the_dashboard_use_what_is_exported(&cluster, &ports, dir.path());
    let mut ledger = Ledger::fill(cluster.volume("busy", "64M"), 4 * MIB);
    ledger.under_load(|_| the_page_and_top_show_the_load(&cluster, &ports, dir.path()));
    cluster.json(&format!("volume unpublish busy --host-nqn {HOST}"));
    a_stopped_node_is_alive_and_not_ready(&cluster, &ports);
    a_bundle_has_the_state_and_no_secret(&cluster, &ports, dir.path());
}
