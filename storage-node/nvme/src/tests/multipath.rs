//! The multipath host against three targets over one device, as its head fails and moves.

use futures_util::future::{join, join_all};
use varve_sim::Process;

use super::*;
use crate::host::{Multipath, PathState, Persistence};

const SECOND: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(100);

fn address(node: u8) -> SocketAddr {
    (Ipv4Addr::new(10, 0, 1, node), 4420).into()
}

fn export_on(node: u8, nodes: &[u8]) -> Export {
    let first_id = u16::from(node) * 100;
    Export { controller_ids: first_id..=first_id + 99, paths: nodes.iter().copied().map(address).collect(), ..export() }
}

struct Node {
    process: Process,
    target: Rc<Target>,
}

/// Nodes 0 to 2 export the volume, and node 0 is its head.
struct Site {
    sim: Sim,
    runtime: Rc<dyn Runtime>,
    network: Rc<dyn Network>,
    device: Rc<RamDevice>,
}

impl Site {
    fn run(scenario: impl AsyncFn(&Self, [Node; 3], Multipath)) {
        for seed in 1..=5 {
            let sim = Sim::new(seed);
            let host = sim.start_process(HOST_IP);
            let site = Self { sim, runtime: host.runtime(), network: host.network(), device: RamDevice::new(SIZE) };
            let nodes = [0, 1, 2].map(|node| site.start(node, &[0, 1, 2]));
            site.promote(&nodes[0]);
            site.sim.block_on(async {
                let host = site.connect(&[0, 1, 2]).await.unwrap();
                site.runtime.sleep(SECOND).await;
                scenario(&site, nodes, host).await;
            });
        }
    }

    fn start(&self, node: u8, nodes: &[u8]) -> Node {
        let process = self.sim.start_process(address(node).ip());
        let target = Target::new(process.runtime(), Limits::default());
        process.runtime().spawn(target.clone().serve(process.network().listen(address(node)).unwrap()));
        target.set_export(export_on(node, nodes));
        target.set_ready();
        Node { process, target }
    }

    fn promote(&self, node: &Node) {
        node.target.set_device(&export().id, Some(self.device.clone()));
    }

    async fn connect(&self, nodes: &[u8]) -> Result<Multipath, Error> {
        let paths: Vec<_> = nodes.iter().copied().map(address).collect();
        let options = Options { keep_alive: 2 * SECOND, depth: 200, ..Options::new(HOST) };
        let persistence = Persistence { reconnect_delay: SECOND, patience: PATIENCE };
        Multipath::connect(self.runtime.clone(), self.network.clone(), &paths, VOLUME, &options, persistence).await
    }

    /// How long a write and its read-back take while `meanwhile` happens.
    async fn pause(&self, host: &Multipath, meanwhile: impl Future<Output = ()>) -> Duration {
        let (started, data) = (self.runtime.now(), filled(self.runtime.random().to_le_bytes()[0], 64 << 10));
        let io = async {
            host.write(0, data.clone()).await.unwrap();
            assert_eq!(host.read(0, 64 << 10).await.unwrap(), data);
            self.runtime.now() - started
        };
        join(io, meanwhile).await.0
    }

    async fn after(&self, span: Duration, deed: impl FnOnce()) {
        self.runtime.sleep(span).await;
        deed();
    }
}

fn states(host: &Multipath) -> Vec<PathState> {
    host.paths().into_values().collect()
}

#[test]
fn commands_follow_a_planned_move_at_once_and_the_old_head_becomes_a_standby() {
    Site::run(async |site, nodes, host| {
        assert_eq!(states(&host), [PathState::Accessible, PathState::Inaccessible, PathState::Inaccessible]);
        nodes[0].target.set_device(&export().id, None);
        assert!(site.pause(&host, async { site.promote(&nodes[2]) }).await < SECOND / 4);
        site.runtime.sleep(2 * SECOND).await;
        assert_eq!(states(&host), [PathState::Inaccessible, PathState::Inaccessible, PathState::Accessible]);
        assert_eq!(host.switches(), 1);
    });
}

#[test]
fn commands_in_flight_on_a_head_that_dies_complete_on_its_successor() {
    Site::run(async |site, nodes, host| {
        site.device.stall();
        let writes = join_all((0..=255).map(|block| host.write(u64::from(block) * 4096, filled(block, 4096))));
        let failover = async {
            site.after(SECOND, || nodes[0].process.crash()).await;
            site.device.release();
            site.after(SECOND, || site.promote(&nodes[1])).await;
        };
        assert!(join(writes, failover).await.0.iter().all(Result::is_ok));
        let expected: Vec<u8> = (0..=255).flat_map(|block| [block; 4096]).collect();
        assert_eq!(host.read(0, MIB).await.unwrap(), expected);
    });
}

#[test]
fn keep_alive_finds_a_silent_head_out() {
    Site::run(async |site, nodes, host| {
        site.sim.cut(HOST_IP, address(0).ip());
        let pause = site.pause(&host, async { site.promote(&nodes[1]) }).await;
        assert!((SECOND..3 * SECOND).contains(&pause), "{pause:?}");
        assert_eq!(states(&host)[0], PathState::Down(Error::TimedOut(2 * SECOND).into()));
    });
}

#[test]
fn a_stuck_write_is_repeated_only_after_its_controller_has_ended_and_never_lands_late() {
    Site::run(async |site, _nodes, host| {
        site.device.stall();
        let unstick = site.after(SECOND, || site.device.pass_new_calls());
        join(host.write(0, filled(1, 4096)), unstick).await.0.unwrap();
        let revoked: Vec<_> = site.device.issuers.borrow().iter().map(varve_io::Issuer::is_revoked).collect();
        assert_eq!((revoked, site.device.calls_under_way.get()), (vec![true, false], 1));
        host.write(0, filled(2, 4096)).await.unwrap();
        site.device.release();
        site.runtime.sleep(SECOND).await;
        assert_eq!(host.read(0, 4096).await.unwrap(), filled(2, 4096));
    });
}

#[test]
fn commands_wait_while_every_node_is_away() {
    Site::run(async |site, nodes, host| {
        nodes.iter().for_each(|node| node.process.crash());
        let pause = site.pause(&host, site.after(90 * SECOND, || site.promote(&site.start(1, &[0, 1, 2])))).await;
        assert!((90 * SECOND..92 * SECOND).contains(&pause), "{pause:?}");
    });
}

#[test]
fn path_errors_are_repeated_at_a_measured_pace_and_other_errors_never() {
    Site::run(async |site, _nodes, host| {
        site.device.failure.set(Some(varve_io::BlockError::CapacityExceeded));
        assert_eq!(status(host.write(0, filled(1, 4096)).await), Status::CAPACITY_EXCEEDED);
        assert_eq!(site.device.issuers.take().len(), 1);
        site.device.failure.set(Some(varve_io::BlockError::NotServing));
        site.pause(&host, site.after(SECOND, || site.device.failure.set(None))).await;
        assert!((5..60).contains(&site.device.issuers.take().len()));
        assert_eq!(host.switches(), 0);
    });
}

#[test]
fn paths_come_and_go_with_the_discovery_log() {
    Site::run(async |site, nodes, host| {
        let added = site.start(3, &[1, 2, 3]);
        (1..).zip(&nodes[1..]).for_each(|(number, node)| node.target.set_export(export_on(number, &[1, 2, 3])));
        site.runtime.sleep(SECOND).await;
        assert_eq!(added.target.connected_hosts(&export().id), [HOST.into()].into());
        nodes[0].target.remove_export(&export().id);
        site.pause(&host, async { site.promote(&added) }).await;
        assert!(host.paths().into_keys().eq([1, 2, 3].map(address)));

        drop(host);
        site.runtime.sleep(5 * SECOND).await;
        assert!(nodes.iter().chain([&added]).all(|node| node.target.connected_hosts(&export().id).is_empty()));
        let through_a_standby = site.connect(&[1]).await.unwrap();
        site.pause(&through_a_standby, async {}).await;
    });
}

#[test]
fn when_patience_runs_out_the_error_tells_of_every_path_and_another_volume_is_never_used() {
    Site::run(async |site, nodes, host| {
        nodes[0].process.crash();
        nodes[2].target.set_export(Export { uuid: Uuid::max(), ..export_on(2, &[0, 1, 2]) });
        site.promote(&nodes[2]);
        let started = site.runtime.now();
        let error = host.write(0, filled(1, 4096)).await.unwrap_err().to_string();
        assert!((PATIENCE..PATIENCE + SECOND).contains(&(site.runtime.now() - started)) && site.device.is_blank());
        for part in ["10.0.1.0:4420 is down (cannot reach", "10.0.1.1:4420 is inaccessible", "another namespace"] {
            assert!(error.contains(part), "{error}");
        }
    });
}

#[test]
fn a_standby_shows_the_same_namespace_and_no_utilization() {
    Site::run(async |site, nodes, host| {
        let options = Options::new(OTHER_HOST);
        let standby = Controller::connect(site.runtime.clone(), &*site.network, address(1), VOLUME, &options);
        let standby = standby.await.unwrap();
        let seen = standby.identity();
        assert_eq!((seen.nguid, seen.size_bytes, seen.used_bytes), (host.identity().nguid, SIZE, 0));
        site.promote(&nodes[1]);
        assert_eq!(standby.identify().await.unwrap().used_bytes, SIZE);
    });
}
