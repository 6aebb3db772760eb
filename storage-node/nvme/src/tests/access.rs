//! Who gets a controller, and that no write outlives one.

use super::{
    raw::{DO_NOT_RETRY, Raw, command, connect, connect_data, in_capsule, patched, read, set_configuration, write},
    *,
};
use crate::DISCOVERY_NQN;

#[test]
fn a_starting_target_refuses_nobody_for_good() {
    Lab::starting(1, Limits::default()).run(async |lab| {
        let refusal = async |nqn, host| status(lab.connect_to(nqn, &Options::new(host)).await);
        assert_eq!(refusal(VOLUME, HOST).await, Status::CONNECT_CONTROLLER_BUSY);
        assert_eq!(refusal(DISCOVERY_NQN, HOST).await, Status::CONNECT_CONTROLLER_BUSY);
        lab.target.set_export(export());
        assert!(refusal(VOLUME, STRANGER).await.may_retry());
        assert!(!lab.connect(HOST).await.is_accessible().await.unwrap());

        lab.target.set_ready();
        assert_eq!(refusal(VOLUME, STRANGER).await, Status::CONNECT_INVALID_HOST);
        assert_eq!(refusal("nqn.2026-01.io.varve:none", HOST).await, Status::CONNECT_INVALID_PARAMETERS);
    });
}

#[test]
fn an_invalid_connect_names_its_fault() {
    scenario(async |lab| {
        let (_admin, id) = Raw::admin(lab, VOLUME, HOST, 0).await;
        let mut io = Raw::io(lab, HOST, id, 1, false).await;
        let (new, own) = (connect_data(VOLUME, HOST, 0xffff), connect_data(VOLUME, HOST, id));
        let invalid = 0x182 | DO_NOT_RETRY;
        for (name, command, data, expected) in [
            ("no Connect", read(0, 1), vec![], (0x00c, 0)),
            ("format", patched(connect(0, 0), 40, &[1]), new.clone(), (0x180 | DO_NOT_RETRY, 0)),
            ("short data", connect(0, 0), vec![0; 512], (0x00f | DO_NOT_RETRY, 0)),
            ("queue of one entry", patched(connect(0, 0), 44, &[0]), new.clone(), (invalid, 44)),
            ("queue too long", patched(connect(2, 0), 44, &[128]), own.clone(), (invalid, 44)),
            ("fifth queue", connect(5, 0), own.clone(), (invalid, 42)),
            ("discovery I/O", connect(1, 0), connect_data(DISCOVERY_NQN, HOST, 1), (invalid, 42)),
            ("static controller", connect(0, 0), own.clone(), (invalid, 0x1_0010)),
            ("unterminated NQN", connect(0, 0), patched(new.clone(), 256, &[b'n'; 256]), (invalid, 0x1_0100)),
            ("NQN not UTF-8", connect(0, 0), patched(new.clone(), 512, &[0xff]), (invalid, 0x1_0200)),
            ("stranger's queue", connect(2, 0), connect_data(VOLUME, STRANGER, id), (0x184 | DO_NOT_RETRY, 0)),
            ("another's controller", connect(2, 0), connect_data(VOLUME, OTHER_HOST, id), (0x182, 0x1_0010)),
            ("another host id", connect(2, 0), patched(own.clone(), 0, &[1]), (0x182, 0x1_0010)),
            ("ended controller", connect(2, 0), connect_data(VOLUME, HOST, id + 1), (0x182, 0x1_0010)),
            ("queue in use", connect(1, 0), own.clone(), (0x00c, 0)),
        ] {
            let mut raw = Raw::greeted(lab, false).await;
            let answer = raw.run_with(&command, &data).await;
            assert_eq!((answer.status, answer.result), expected, "{name}");
            assert_eq!(raw.provoke(raw.capsule(&read(0, 1), &[])).await, (2, 0), "{name}");
        }
        assert_eq!(io.run(&read(0, 1)).await.status, 0);
    });
}

#[test]
fn controller_ids_go_round_within_the_range_of_the_export() {
    scenario(async |lab| {
        lab.target.set_export(Export { controller_ids: 0xffee..=0xffff, ..export() });
        let mut hosts = Vec::new();
        for expected in [0xffee, 0xffef, 0xffee] {
            hosts.push(lab.connect(HOST).await);
            assert_eq!(hosts.last().unwrap().identity().controller_id, expected);
        }
        lab.target.set_export(Export { controller_ids: 0xffee..=0xffee, ..export() });
        assert_eq!(status(lab.connect_to(VOLUME, &Options::new(OTHER_HOST)).await), Status::CONNECT_CONTROLLER_BUSY);
    });
}

/// The queues of a controller whose write is stalled in the device, and a queue that it does not use.
struct Stalled {
    admin: Raw,
    spare: Raw,
}

/// Stalls a write, lets `cause` end its controller's I/O, and checks that the write cannot land after a newer one.
fn assert_no_ghost_write(cause: impl AsyncFnOnce(&Lab, &mut Stalled)) {
    scenario(async |lab| {
        let (admin, id) = Raw::admin(lab, VOLUME, HOST, 5000).await;
        let mut io = Raw::io(lab, HOST, id, 1, false).await;
        let mut stalled = Stalled { admin, spare: Raw::io(lab, HOST, id, 2, false).await };
        lab.device.stall();
        io.send(io.capsule(&in_capsule(write(0, 1)), &[0xaa; 4096])).await;
        lab.settle().await;
        let issuer = lab.device.last_issuer();
        assert!(!issuer.is_revoked());

        cause(lab, &mut stalled).await;
        assert_eq!(lab.runtime.timeout(Duration::from_secs(1), io.receive()).await, Some(None));
        assert!(issuer.is_revoked());

        lab.target.set_export(export());
        lab.target.set_device(&export().id, Some(lab.device.clone()));
        lab.device.pass_new_calls();
        let host = lab.connect(OTHER_HOST).await;
        host.write(0, filled(0xbb, 4096)).await.unwrap();
        lab.device.release();
        lab.settle().await;
        assert_eq!(host.read(0, 4096).await.unwrap(), filled(0xbb, 4096));
    });
}

#[test]
fn no_write_outlives_any_connection_of_its_controller() {
    assert_no_ghost_write(async |_, stalled| stalled.admin.stream.shutdown());
    assert_no_ghost_write(async |_, stalled| stalled.spare.stream.shutdown());
    assert_no_ghost_write(async |lab, stalled| {
        stalled.spare.provoke(vec![0xff; 8]).await;
        assert!(lab.device.last_issuer().is_revoked());
    });
}

#[test]
fn no_write_outlives_a_reset_or_a_shutdown() {
    for configuration in [0x46_0000, 0x46_4001] {
        assert_no_ghost_write(async |lab, stalled| {
            stalled.admin.run(&set_configuration(configuration)).await;
            assert!(lab.device.last_issuer().is_revoked());
        });
    }
}

#[test]
fn no_write_outlives_the_keep_alive_timer() {
    assert_no_ghost_write(async |lab, _| {
        lab.sim.cut(HOST_IP, TARGET_IP);
        lab.runtime.sleep(Duration::from_millis(3900)).await;
        assert!(!lab.device.last_issuer().is_revoked());
        lab.runtime.sleep(Duration::from_millis(200)).await;
        assert!(lab.device.last_issuer().is_revoked());
        lab.sim.heal(HOST_IP, TARGET_IP);
    });
}

#[test]
fn no_write_outlives_a_new_connection_of_its_host() {
    assert_no_ghost_write(async |lab, _| {
        Raw::admin(lab, VOLUME, HOST, 0).await;
        assert!(lab.device.last_issuer().is_revoked());
    });
}

#[test]
fn no_write_outlives_a_change_that_takes_its_access_away() {
    let changes: [fn(&Target); 6] = [
        |target| target.set_export(Export { hosts: allowing(&[OTHER_HOST]), ..export() }),
        |target| target.set_export(Export { controller_ids: 200..=299, ..export() }),
        |target| target.set_export(Export { uuid: Uuid::max(), ..export() }),
        |target| target.set_device(&export().id, None),
        |target| target.set_device(&export().id, Some(RamDevice::new(SIZE))),
        |target| target.remove_export(&export().id),
    ];
    for change in changes {
        assert_no_ghost_write(async |lab, stalled| {
            change(&lab.target);
            assert!(lab.device.last_issuer().is_revoked());
            assert_eq!(stalled.admin.receive().await, None);
        });
    }
}

#[test]
fn other_hosts_and_other_paths_are_left_alone() {
    scenario(async |lab| {
        let second_path = SocketAddr::new(TARGET_IP, 4421);
        lab.runtime.spawn(lab.target.clone().serve(lab.target_network.listen(second_path).unwrap()));
        let (first, other) = (lab.connect(HOST).await, lab.connect(OTHER_HOST).await);
        let options = Options::new(HOST);
        let second = Controller::connect(lab.runtime.clone(), &*lab.network, second_path, VOLUME, &options).await;
        assert_serves(&other).await;
        lab.target.set_export(Export { hosts: allowing(&[HOST]), ..export() });
        assert!(matches!(other.flush().await, Err(Error::Disconnected(_))));
        assert_serves(&first).await;
        assert_serves(&second.unwrap()).await;
    });
}

#[test]
fn the_admin_queue_outlives_its_io_queues() {
    scenario(async |lab| {
        let (mut admin, id) = Raw::admin(lab, VOLUME, HOST, 0).await;
        for _ in 0..2 {
            let mut io = Raw::io(lab, HOST, id, 1, false).await;
            assert_eq!(io.run(&read(0, 1)).await.status, 0);
            drop(io);
            lab.settle().await;
        }
        admin.run(&set_configuration(0x46_4001)).await;
        assert_eq!(admin.run(&command(0x7f, 4, &[0, 0x1c], 0)).await.result, 0b1001);
    });
}

#[test]
fn any_command_keeps_a_controller_alive() {
    scenario(async |lab| {
        let idle = lab.connect(OTHER_HOST).await;
        let (mut admin, id) = Raw::admin(lab, VOLUME, HOST, 2000).await;
        let mut io = Raw::io(lab, HOST, id, 1, false).await;
        for _ in 0..100 {
            assert_eq!(io.run(&read(0, 1)).await.status, 0);
            lab.settle().await;
        }
        admin.run(&command(9, 0, &[0x0f, 100], 0)).await;
        assert_eq!(lab.runtime.timeout(Duration::from_millis(200), admin.receive()).await, Some(None));
        assert_serves(&idle).await;
    });
}
