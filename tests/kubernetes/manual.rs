//! The Kubernetes commands in the README and docs/, as they are written, on real kubelets.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use super::{
    lab::{Lab, ROOT},
    workers::{CLUSTER, Workers},
};
use crate::{
    harness::{MIB, stdout, wait_until},
    loop_device::Loop,
    manual,
    site::Daemon,
    tool,
};

/// Someone with a checkout, who fills in what a page leaves to them.
struct Reader<'a>(&'a Lab);

impl<'a> Reader<'a> {
    fn new(lab: &'a Lab) -> Self {
        fs::create_dir(lab.file("checkout")).unwrap();
        stdout(Command::new("cp").arg("-rL").arg(format!("{ROOT}/deploy")).arg(lab.file("checkout")));
        fs::write(lab.file("checkout/lab.json"), Lab::usual_values().to_string()).unwrap();
        Self(lab)
    }

    fn edit(&self, example: &str, change: impl FnOnce(String) -> String) {
        let path = self.0.file(&format!("checkout/deploy/examples/{example}"));
        fs::write(&path, change(fs::read_to_string(&path).unwrap())).unwrap();
    }

    fn block(page: &str, words: &str) -> String {
        let text = manual::read(page);
        let block = manual::shell_blocks(&text).find(|block| block.contains(words)).unwrap();
        block.replace("IMAGE", "localhost/varve:lab --values lab.json").replace("WORKER…", "node1 node2")
    }

    fn shell(&self, script: &str) -> Command {
        let mut like = self.0.client("kubectl", "");
        like.current_dir(self.0.file("checkout")).env("KUBE_EDITOR", "sed -i /name:.main$/s/main/second/");
        manual::shell(script, &like)
    }

    fn run(&self, script: &str) -> String {
        stdout(&mut self.shell(script))
    }

    /// For a command that goes on until it is interrupted. Returns once it has printed those words.
    fn start(&self, line: &str, words: &str) -> Daemon {
        let mut daemon = Daemon(self.shell(&format!("exec {line}")).stdout(Stdio::piped()).spawn().unwrap());
        let output = BufReader::new(daemon.0.stdout.as_mut().unwrap());
        assert!(output.lines().any(|it| it.unwrap().contains(words)), "{line}");
        daemon
    }
}

fn lines<const N: usize>(block: &str) -> [&str; N] {
    block.lines().collect::<Vec<_>>().try_into().unwrap()
}

fn installing(reader: &Reader<'_>, workers: &Workers) {
    reader.edit("cluster.yaml", |_| workers.cluster_manifest());
    let block = Reader::block("docs/kubernetes.md", "helm install");
    let command = |line: &str| line.split('#').next().unwrap().trim().to_owned();
    let in_readme = Reader::block("README.md", "helm install");
    assert!(in_readme.lines().map(command).eq(block.lines().take(2).map(command)));
    assert!(reader.run(&block).contains("storagenode.storage.simplyblock.io/main-4"));
    workers.await_online();
    let page = manual::read("docs/kubernetes.md");
    let revert = page.split_once("```yaml\n").unwrap().1.split_once("```").unwrap().0;
    assert_eq!(workers.lab.offer("create --dry-run=server -f -", revert), Ok(String::new()));
}

fn monitoring(reader: &Reader<'_>) {
    let block = Reader::block("docs/monitoring.md", "port-forward");
    let [fetch_token, forward] = lines(&block);
    let (token, _forward) = (reader.run(fetch_token), reader.start(forward, "Forwarding from 127.0.0.1:9090"));
    let metrics = tool("curl", &["-sS", "--noproxy", "*", "--oauth2-bearer", token.trim(), "127.0.0.1:9090/metrics"]);
    assert!(metrics.contains("varve_cluster_health"), "{metrics}");
    reader.0.kubectl("wait apiservice/v1alpha2.metrics.simplyblock.io --for condition=Available --timeout 600s");
    let block = Reader::block("docs/monitoring.md", "storagenodemetrics");
    wait_until("the metrics are listed", || {
        reader
            .shell(&block)
            .output()
            .is_ok_and(|it| it.status.success() && String::from_utf8_lossy(&it.stdout).contains("main-4"))
    });
}

fn operating(reader: &Reader<'_>, workers: &Workers) {
    let (lab, block) = (reader.0, Reader::block("docs/operations.md", "operation.yaml"));
    let [begin, watch, abort] = lines(&block);
    // The restart then waits, and so is still there to be aborted.
    workers.fill_a_volume();
    workers.varve("node stop main-2");
    reader.run(begin);
    drop(reader.start(watch, "restart-main-1"));
    reader.run(abort);
    lab.await_phase("storagenodeops/restart-main-1", "Aborted");
    workers.varve("node start main-2");
    lab.await_phase(CLUSTER, "Online");
}

fn discovering(reader: &Reader<'_>) {
    let (lab, block) = (reader.0, Reader::block("docs/operations.md", "discover.yaml"));
    let spare = Loop::new(&lab.file("spare"), 512 * MIB, 4096);
    reader.edit("discover.yaml", |it| {
        it.replace("driveSizeRange: 100G-30T", &format!("blockAllowList: [{}]", spare.path))
    });
    let [discover, show, edit] = lines(&block);
    reader.run(discover);
    lab.await_phase("clusterdeploymentconfigs/first", "Draft");
    assert!(reader.run(show).contains(&spare.path));
    reader.run(edit);
    assert_eq!(lab.get("clusterdeploymentconfigs/first")["spec"]["cluster"]["name"], "second");
}

fn switching_more_on(reader: &Reader<'_>) {
    let lab = reader.0;
    reader.run(&Reader::block("docs/shared-filesystems.md", "enablePNFS"));
    assert_eq!(lab.get("simplyblockdrivers/varve")["spec"]["pnfs"]["enablePNFS"], true);

    // This machine's own volume groups are not ours to look at.
    reader.edit("pillar.yaml", |it| it.replace("worker-1", "node2").replace("Group: data", "Group: varve-lab-none"));
    let block = Reader::block("docs/pillar.md", "helm upgrade").replace(r#""data""#, r#""varve-lab-none""#);
    assert!(reader.run(&block).contains("shelf"));
    lab.await_reason("pillaragents/shelf", "AgentConnected", "Authenticated");
    let block = Reader::block("docs/pillar.md", "cert issue");
    reader.run(block.split_once("# On that machine").unwrap().0);
    assert_eq!(varve_pki::identity_in(&lab.file("checkout/agent")), Some(varve_pki::Identity::PillarAgent));
}

#[test]
fn the_pages_for_kubernetes_work_one_after_another() {
    // The fifth is for discovery.
    let Some(mut workers) = Workers::without_drives("the manual's lab", 5, &[]) else { return };
    workers.add_drives();
    let reader = Reader::new(&workers.lab);
    installing(&reader, &workers);
    monitoring(&reader);
    operating(&reader, &workers);
    discovering(&reader);
    switching_more_on(&reader);
}

#[test]
fn the_page_for_clusters_by_selector_works() {
    let Some(workers) = Workers::without_drives("the manual's lab", 3, &["bare"]) else { return };
    let shown = Reader::new(&workers.lab).run(&Reader::block("docs/elastic.md", "helm install"));
    assert!(shown.contains("elasticstorageclass.storage.deckhouse.io/shared"), "{shown}");
    workers.lab.await_reason("elasticclusters/elastic", "StorageReady", "NoDevices");
}
