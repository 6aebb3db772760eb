//! Commands on admin queues: identify, logs, features, events and discovery.

use std::net::Ipv6Addr;

use varve_io::BlockError;

use super::{
    raw::{DO_NOT_RETRY, Raw, command, get_log, patched, set_configuration, u16_at, u32_at},
    *,
};
use crate::{
    DISCOVERY_NQN, Notice,
    host::{DiscoveredPath, discover},
};

fn event_request(id: u8) -> Vec<u8> {
    patched(command(0x0c, 0, &[], 0), 2, &[id])
}

async fn assert_quiet(lab: &Lab, admin: &mut Raw) {
    lab.settle().await;
    assert_eq!(admin.run(&command(0x18, 0, &[], 0)).await.command, 7, "an event came before the Keep Alive's answer");
}

#[test]
fn identifiers_follow_from_the_export_and_utilization_from_the_node() {
    scenario(async |lab| {
        let host = lab.connect(HOST).await;
        let identity = host.identity();
        assert_eq!((&*identity.serial, identity.nguid), ("00112233445566778899", export().uuid));
        assert_eq!((identity.controller_id, identity.size_bytes, identity.used_bytes), (100, SIZE, SIZE));
        assert_eq!((identity.block_bytes, identity.max_transfer_bytes), (4096, MIB));
        lab.target.set_usage(&export().id, 8192);
        assert_eq!(host.identify().await.unwrap().used_bytes, 8192);

        let (mut admin, _) = Raw::admin(lab, VOLUME, OTHER_HOST, 0).await;
        let id = export().uuid.into_bytes();
        let descriptors = [&[2, 16, 0, 0], &id[..], &[3, 16, 0, 0], &id[..]].concat();
        assert_eq!(admin.run(&command(6, 1, &[3], 4096)).await.data, patched(vec![0; 4096], 0, &descriptors));
        assert_eq!(admin.run(&command(6, 0, &[2], 4096)).await.data, patched(vec![0; 4096], 0, &[1]));
        assert_eq!(admin.run(&command(6, 1, &[2], 4096)).await.data, [0; 4096]);
    });
}

/// Unlike Linux, SPDK enables health warnings, reads the keep-alive timer back and asks for 1,024 queues.
#[test]
fn the_start_up_requests_of_spdk_succeed() {
    scenario(async |lab| {
        let (mut admin, _) = Raw::admin(lab, VOLUME, HOST, 10_000).await;
        assert_eq!(admin.run(&command(0x09, 0, &[0x0b, 0x91f], 0)).await.status, 0);
        assert_eq!(admin.run(&command(0x0a, 0, &[0x0f], 0)).await.result, 10_000);
        assert_eq!(admin.run(&command(0x09, 0, &[0x07, 0x03ff_03ff], 0)).await.result, 0x0003_0003);
        let ana = admin.run(&get_log(0x0c, 0, 52)).await.data;
        assert_eq!((u16_at(&ana, 8), u32_at(&ana, 16), u32_at(&ana, 20), ana[32], u32_at(&ana, 48)), (1, 1, 1, 1, 1));
    });
}

#[test]
fn invalid_admin_commands_get_their_status() {
    let cases = [
        ("format", command(0x80, 1, &[], 0), 0x001),
        ("authentication", command(0x7f, 5, &[], 0), 0x001),
        ("unknown property", command(0x7f, 4, &[0, 0x1000], 0), 0x002),
        ("read-only property", command(0x7f, 0, &[0, 0x1c], 0), 0x002),
        ("unknown structure", command(6, 0, &[0x7e], 4096), 0x002),
        ("volatile write cache", command(0x0a, 0, &[6], 0), 0x002),
        ("unsupported event", command(0x09, 0, &[0x0b, 1 << 9], 0), 0x002),
        ("65,536 queues", command(0x09, 0, &[7, 0xffff], 0), 0x002),
        ("log above MDTS", get_log(2, 0, MIB + 4), 0x002),
        ("log of 16 GiB", command(2, 0, &[0xffff_0002, 0xffff], 0), 0x002),
        ("unaligned log offset", get_log(2, 2, 4), 0x002),
        ("log offset past the end", get_log(2, 516, 4), 0x002),
        ("other namespace", command(6, 2, &[0], 4096), 0x00b),
        ("short buffer", command(6, 0, &[1], 512), 0x00f),
        ("discovery log", get_log(0x70, 0, 1024), 0x109),
        ("saved feature", command(0x09, 0, &[1 << 31 | 0x0f], 0), 0x10d),
        ("fixed feature", command(0x09, 0, &[2, 1], 0), 0x10e),
    ];
    scenario(async |lab| {
        let (mut admin, _) = Raw::admin(lab, VOLUME, HOST, 0).await;
        for (name, command, expected) in cases {
            assert_eq!(admin.run(&command).await.status, expected | DO_NOT_RETRY, "{name}");
        }
        assert_eq!(admin.run(&get_log(2, 0, MIB)).await.data, filled(0, MIB));
        admin.run(&set_configuration(0)).await;
        assert_eq!(admin.run(&command(6, 0, &[1], 4096)).await.status, 0x00c);
    });
}

#[test]
fn the_health_and_error_logs_count_what_happened() {
    scenario(async |lab| {
        let host = lab.connect(HOST).await;
        host.write(0, filled(1, MIB)).await.unwrap();
        host.read(0, 4096).await.unwrap();
        host.read(0, 4096).await.unwrap();
        lab.device.failure.set(Some(BlockError::Unrecoverable));
        host.read(5 * 4096, 4096).await.unwrap_err();

        let (mut admin, _) = Raw::admin(lab, VOLUME, OTHER_HOST, 0).await;
        let health = admin.run(&get_log(2, 0, 512)).await.data;
        assert_eq!([32, 48, 64, 80, 160, 176].map(|at| u32_at(&health, at)), [1, 3, 2, 1, 1, 1]);
        let error = admin.run(&get_log(1, 0, 64)).await.data;
        assert_eq!((u32_at(&error, 0), u16_at(&error, 12) >> 1, u32_at(&error, 16)), (1, 0x281 | DO_NOT_RETRY, 5));
    });
}

#[test]
fn an_ana_change_is_announced_even_if_the_log_was_read_and_notices_were_off() {
    scenario(async |lab| {
        lab.target.set_device(&export().id, None);
        let (mut admin, mut io) = Raw::pair(lab, HOST, false).await;
        assert_eq!(admin.run(&get_log(0x0c, 0, 52)).await.data[32], 3);
        for refused in [raw::read(0, 1), raw::write(0, 16), command(0, 1, &[], 0), command(8, 1, &[], 0)] {
            assert_eq!(io.run(&refused).await.status, 0x302);
        }
        assert_eq!(u32_at(&admin.run(&command(6, 1, &[0], 4096)).await.data, 0), 1 << 18);

        lab.target.set_device(&export().id, Some(lab.device.clone()));
        assert_eq!(admin.run(&get_log(0x0c, 0, 52)).await.data[32], 1);
        admin.submit(&event_request(31)).await;
        assert_quiet(lab, &mut admin).await;
        admin.run(&command(9, 0, &[0x0b, 0x900], 0)).await;
        let notice = admin.answer().await;
        assert_eq!((notice.command, notice.result), (31, 0x0c_0302));
        assert_eq!(io.run(&raw::read(0, 1)).await.status, 0);
    });
}

#[test]
fn a_second_resize_is_announced_once_the_first_is_acknowledged() {
    scenario(async |lab| {
        let (mut admin, _) = Raw::admin(lab, VOLUME, HOST, 0).await;
        admin.run(&command(9, 0, &[0x0b, 0x900], 0)).await;
        admin.submit(&event_request(30)).await;
        admin.submit(&event_request(31)).await;
        lab.target.set_export(export());
        lab.target.set_device(&export().id, Some(lab.device.clone()));
        assert_quiet(lab, &mut admin).await;

        lab.target.set_export(Export { size_bytes: 2 * SIZE, ..export() });
        assert_eq!(admin.answer().await.result, 0x04_0002);
        lab.target.set_export(Export { size_bytes: 3 * SIZE, ..export() });
        assert_eq!(u32_at(&admin.run(&get_log(1 << 15 | 4, 0, 4096)).await.data, 0), 1);
        assert_quiet(lab, &mut admin).await;
        assert_eq!(u32_at(&admin.run(&get_log(4, 0, 4096)).await.data, 0), 1);
        assert_eq!(admin.answer().await.result, 0x04_0002);
    });
}

#[test]
fn the_host_follows_notices() {
    scenario(async |lab| {
        lab.target.set_device(&export().id, None);
        let host = lab.connect(HOST).await;
        assert!(!host.is_accessible().await.unwrap());
        lab.target.set_device(&export().id, Some(lab.device.clone()));
        assert_eq!(host.next_notice().await, Ok(Notice::AnaChanged));
        assert!(host.is_accessible().await.unwrap());
        for size_bytes in [2 * SIZE, 3 * SIZE] {
            lab.target.set_export(Export { size_bytes, ..export() });
            assert_eq!(host.next_notice().await, Ok(Notice::NamespaceChanged));
            assert_eq!(host.identify().await.unwrap().size_bytes, size_bytes);
        }
    });
}

#[test]
fn event_requests_are_bounded_and_can_be_aborted() {
    scenario(async |lab| {
        let (mut admin, _) = Raw::admin(lab, VOLUME, HOST, 0).await;
        for id in 20..24 {
            admin.submit(&event_request(id)).await;
        }
        assert_eq!(admin.run(&event_request(24)).await.status, 0x105 | DO_NOT_RETRY);
        assert_eq!(admin.run(&command(8, 0, &[21 << 16 | 1], 0)).await.result, 1);
        let aborted = admin.run(&command(8, 0, &[21 << 16], 0)).await;
        assert_eq!((aborted.command, aborted.status, admin.answer().await.result), (21, 0x007, 0));
    });
}

#[test]
fn discovery_shows_a_host_every_path_of_its_own_subsystems() {
    scenario(async |lab| {
        let paths = vec![PATH, SocketAddr::new(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1).into(), 14_420)];
        let mut expected = Vec::new();
        for index in 0..9 {
            let nqn = format!("nqn.2026-01.io.varve:{index}");
            expected.extend(paths.iter().map(|&address| DiscoveredPath { nqn: nqn.clone(), address }));
            lab.target.set_export(Export {
                id: crate::ExportId::sole(&nqn),
                hosts: allowing(&[HOST]),
                paths: paths.clone(),
                ..export()
            });
        }
        expected.push(DiscoveredPath { nqn: VOLUME.into(), address: PATH });
        for (host, expected) in [(HOST, &expected[..]), (OTHER_HOST, &expected[18..]), (STRANGER, &[])] {
            assert_eq!(
                discover(lab.runtime.clone(), &*lab.network, PATH, &Options::new(host)).await.unwrap(),
                expected
            );
        }

        let (mut admin, _) = Raw::admin(lab, DISCOVERY_NQN, HOST, 0).await;
        let whole = admin.run(&get_log(0x70, 0, 21 << 10)).await.data;
        assert_eq!((u32_at(&whole, 8), &whole[1024..1027], &whole[2048..2051]), (19, &[3, 1, 2][..], &[3, 2, 2][..]));
        for (offset, len) in [(4, 8), (1020, 2052), (19 << 10, 2048), (20 << 10, 4)] {
            assert_eq!(admin.run(&get_log(0x70, offset, len)).await.data, whole[offset as usize..][..len as usize]);
        }
        assert_eq!(admin.run(&get_log(0x70, (20 << 10) + 4, 4)).await.status, 0x002 | DO_NOT_RETRY);
    });
}

#[test]
fn a_discovery_change_is_announced_only_to_the_hosts_it_concerns() {
    scenario(async |lab| {
        let (mut admin, _) = Raw::admin(lab, DISCOVERY_NQN, STRANGER, 0).await;
        admin.run(&command(9, 0, &[0x0b, 1 << 31], 0)).await;
        admin.submit(&event_request(31)).await;
        lab.target.set_export(Export { paths: Vec::new(), ..export() });
        assert_quiet(lab, &mut admin).await;
        let before = admin.run(&get_log(0x70, 0, 16)).await.data;

        lab.target.set_export(Export { hosts: allowing(&[STRANGER]), ..export() });
        assert_eq!(admin.answer().await.result, 0x70_f002);
        let after = admin.run(&get_log(0x70, 0, 16)).await.data;
        assert_eq!((u32_at(&after, 0), u32_at(&after, 8)), (u32_at(&before, 0) + 1, 1));

        admin.submit(&event_request(31)).await;
        lab.target.remove_export(&export().id);
        assert_eq!(admin.answer().await.result, 0x70_f002);
    });
}
