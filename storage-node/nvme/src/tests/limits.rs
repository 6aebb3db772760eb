//! What hosts can make the target hold.

use futures_util::future::{join, join_all};

use super::{
    raw::{Raw, command, ic_request, read, write},
    *,
};
use crate::DISCOVERY_NQN;

const BUFFER_BYTES: usize = 16 << 20;

fn small_buffer() -> Limits {
    Limits { buffer_bytes: BUFFER_BYTES, ..Limits::default() }
}

#[test]
fn data_in_flight_stays_within_the_buffer_and_every_command_completes() {
    Lab::serving(1, small_buffer()).run(async |lab| {
        let names: Vec<_> = (0..6).map(|index| format!("{HOST}{index}")).collect();
        lab.target.set_export(Export { hosts: allowing(&names), ..export() });
        let hosts = join_all(names.iter().map(|name| lab.connect(name))).await;
        let data = filled(1, MIB);
        // Capsules come between the large writes and the data that their R2Ts ask for.
        let commands = hosts.iter().flat_map(|host| (0..120).map(move |index| (host, index))).map(
            async |(host, index)| match index % 20 {
                0 => host.write(0, data.clone()).await.unwrap(),
                1 => drop(host.read(0, MIB).await.unwrap()),
                _ => host.write(0, data.slice(..32 << 10)).await.unwrap(),
            },
        );
        lab.device.stall();
        let observe = async {
            // Longer than the stall timeout: a host that the target holds back is not the one that stalls.
            lab.runtime.sleep(Duration::from_secs(45)).await;
            assert!((BUFFER_BYTES / 4..=BUFFER_BYTES).contains(&lab.device.bytes_under_way.get()));
            lab.device.release();
        };
        join(join_all(commands), observe).await;
    });
}

#[test]
fn a_host_that_stalls_on_many_volumes_blocks_nobody_and_is_dropped() {
    for command in [read(0, 256), write(0, 256)] {
        Lab::serving(1, small_buffer()).run(async |lab| {
            let mut stalled = Vec::new();
            for index in 0..6 {
                let nqn = format!("{VOLUME}{index}");
                lab.target.set_export(Export { id: crate::ExportId::sole(&nqn), ..export() });
                lab.target.set_device(&crate::ExportId::sole(&nqn), Some(lab.device.clone()));
                let (admin, id) = Raw::admin(lab, &nqn, HOST, 0).await;
                let mut io = Raw::greeted(lab, false).await;
                assert_eq!(io.run_with(&raw::connect(1, 0), &raw::connect_data(&nqn, HOST, id)).await.status, 0);
                io.send(io.capsule(&command, &[]).repeat(32)).await;
                stalled.push((admin, io));
            }
            lab.settle().await;

            let other = lab.connect(OTHER_HOST).await;
            let work = join(other.write(0, filled(1, MIB)), other.read(0, MIB));
            assert!(matches!(lab.runtime.timeout(Duration::from_secs(1), work).await, Some((Ok(()), Ok(_)))));
            let started = lab.runtime.now();
            assert_eq!(stalled[0].0.receive().await, None);
            assert!((25..40).contains(&(lab.runtime.now() - started).as_secs()));
        });
    }
}

#[test]
fn a_stalled_volume_does_not_block_the_other_volumes_of_its_host() {
    Lab::serving(1, small_buffer()).run(async |lab| {
        let healthy = format!("{VOLUME}2");
        lab.target.set_export(Export { id: crate::ExportId::sole(&healthy), ..export() });
        lab.target.set_device(&crate::ExportId::sole(&healthy), Some(RamDevice::new(SIZE)));
        lab.device.stall();
        let (_admin, io) = Raw::pair(lab, HOST, false).await;
        io.send(io.capsule(&read(0, 256), &[]).repeat(32)).await;
        lab.settle().await;
        assert_eq!(lab.device.bytes_under_way.get(), 3 << 20);
        lab.connect_to(&healthy, &Options::new(HOST)).await.unwrap().read(0, MIB).await.unwrap();
    });
}

#[test]
fn a_host_that_reads_no_answers_is_not_read_from() {
    scenario(async |lab| {
        let (admin, io) = Raw::pair(lab, HOST, false).await;
        let flood = admin.send(admin.capsule(&command(6, 0, &[1], 4096), &[]).repeat(100_000));
        assert_eq!(lab.runtime.timeout(Duration::from_secs(10), flood).await, None);
        let flood = async {
            for _ in 0..20_000 {
                io.send(io.capsule(&command(0, 1, &[], 0), &[]).repeat(8)).await;
                lab.runtime.sleep(Duration::from_millis(10)).await;
            }
        };
        assert_eq!(lab.runtime.timeout(Duration::from_secs(600), flood).await, None);
    });
}

#[test]
fn silent_sockets_are_closed() {
    scenario(async |lab| {
        let (mute, halting, greeted) = (Raw::dial(lab).await, Raw::dial(lab).await, Raw::greeted(lab, false).await);
        let (discovery, _) = Raw::admin(lab, DISCOVERY_NQN, STRANGER, 0).await;
        halting.send(ic_request(false)[..50].to_vec()).await;
        let started = lab.runtime.now();
        for (mut raw, seconds) in [(mute, 15.0), (halting, 15.0), (greeted, 15.0), (discovery, 120.0)] {
            assert_eq!(raw.receive().await, None);
            assert_eq!((lab.runtime.now() - started).as_secs_f64().round(), seconds);
        }
    });
}

#[test]
fn silent_sockets_and_strangers_make_way_for_hosts() {
    let limits = Limits { pending_connections: 3, discovery_controllers: 3, ..Limits::default() };
    Lab::serving(1, limits).run(async |lab| {
        let (mut listed, _) = Raw::admin(lab, DISCOVERY_NQN, HOST, 0).await;
        let mut idle = Vec::new();
        for _ in 0..3 {
            idle.push(Raw::admin(lab, DISCOVERY_NQN, STRANGER, 0).await.0);
        }
        for _ in 0..3 {
            idle.push(Raw::greeted(lab, false).await);
        }
        assert_serves(&lab.connect(HOST).await).await;
        for (mut raw, closed) in idle.into_iter().zip([true, false, false, true, false, false]) {
            assert_eq!(lab.runtime.timeout(Duration::from_secs(1), raw.receive()).await.is_some(), closed);
        }
        assert_eq!(listed.run(&command(0x18, 0, &[], 0)).await.status, 0);
    });
}

#[test]
fn a_full_target_closes_new_sockets_until_there_is_room() {
    Lab::serving(1, Limits { connections: 2, ..Limits::default() }).run(async |lab| {
        let host = lab.connect(HOST).await;
        let refused = lab.connect_to(VOLUME, &Options::new(OTHER_HOST)).await;
        assert!(matches!(refused, Err(Error::Disconnected(_))));
        assert_serves(&host).await;
        drop(host);
        lab.settle().await;
        assert_serves(&lab.connect(OTHER_HOST).await).await;
    });
}

#[test]
fn writes_that_are_held_back_do_not_block_the_other_volumes_of_their_host() {
    Lab::serving(1, small_buffer()).run(async |lab| {
        let (free, mut hosts) = (RamDevice::new(SIZE), Vec::new());
        for (index, device) in [&free, &lab.device, &lab.device, &lab.device].into_iter().enumerate() {
            let id = crate::ExportId::sole(&format!("{VOLUME}{index}"));
            lab.target.set_export(Export { id: id.clone(), ..export() });
            lab.target.set_device(&id, Some(device.clone()));
            hosts.push(lab.connect_to(&id.nqn, &Options::new(HOST)).await.unwrap());
        }
        lab.device.is_throttled.set(true);
        let data = filled(1, 32 << 10);
        let held = hosts[1..].iter().flat_map(|host| (0..100).map(|_| host.write(0, data.clone())));
        let neighbour = async {
            lab.settle().await;
            let write = hosts[0].write(0, data.clone());
            assert_eq!(lab.runtime.timeout(Duration::from_millis(100), write).await, Some(Ok(())));
            lab.device.release();
        };
        let (written, returned): (Vec<_>, _) =
            join(join_all(held), neighbour).await.0.into_iter().partition(Result::is_ok);
        assert_eq!(written.len() * data.len(), BUFFER_BYTES / 4);
        assert!(returned.into_iter().all(|outcome| status(outcome).is_path_error()));
    });
}
