//! Authentication, read-only hosts and shared subsystems.

use varve_types::{ChapKey, ChapKeys, SubsystemId};

use super::{
    raw::{DO_NOT_RETRY, Raw, command, connect, connect_data, read, set_configuration},
    *,
};
use crate::Notice;

fn keys(host: u8, controller: u8) -> Option<ChapKeys> {
    Some(ChapKeys { host: ChapKey([host; 32]), controller: ChapKey([controller; 32]) })
}

#[test]
fn only_the_right_keys_get_in_and_a_stranger_disturbs_nobody() {
    scenario(async |lab| {
        let access = HostAccess { is_read_only: false, keys: keys(1, 2) };
        lab.target.set_export(Export { hosts: [(HOST.into(), access)].into(), ..export() });
        let connect_with = async |keys| lab.connect_to(VOLUME, &Options { keys, ..Options::new(HOST) }).await;
        let host = connect_with(keys(1, 2)).await.unwrap();
        for (keys, why) in [(None, "asks for a key"), (keys(2, 2), "refuses"), (keys(1, 1), "controller's key")] {
            let error = connect_with(keys).await.map(drop).unwrap_err();
            assert!(matches!(error, Error::Unproven(text) if text.contains(why)), "{error}");
        }
        // Neither kind of queue can skip the exchange.
        for (queue, controller, next) in
            [(0, 0xffff, set_configuration(1)), (2, host.identity().controller_id, read(0, 1))]
        {
            let mut raw = Raw::greeted(lab, false).await;
            let joined = raw.run_with(&connect(queue, 0), &connect_data(VOLUME, HOST, controller)).await;
            assert_eq!((joined.result >> 17, raw.run(&next).await.status), (1, 0x191 | DO_NOT_RETRY));
        }
        assert_serves(&host).await;
    });
}

#[test]
fn a_reader_cannot_change_anything() {
    scenario(async |lab| {
        let mut export = export();
        export.hosts.get_mut(OTHER_HOST).unwrap().is_read_only = true;
        lab.target.set_export(export);
        let (writer, reader) = (lab.connect(HOST).await, lab.connect(OTHER_HOST).await);
        writer.write(0, filled(1, 4096)).await.unwrap();
        let refused = [
            reader.write(0, filled(2, 4096)).await,
            reader.write_zeroes(0, 4096).await,
            reader.deallocate(&[0..4096, 0..4096]).await,
        ];
        assert_eq!(refused.map(status), [Status::WRITE_PROTECTED; 3]);
        assert_eq!(reader.read(0, 4096).await.unwrap(), filled(1, 4096));
    });
}

fn member(namespace: u32, hosts: &[&str]) -> Export {
    let (id, shared) = (ExportId { nqn: VOLUME.into(), namespace }, Some(SubsystemId::from_bytes([1; 16])));
    Export { id, shared, uuid: Uuid::from_u128(namespace.into()), hosts: allowing(hosts), ..export() }
}

#[test]
fn the_namespaces_of_a_shared_subsystem_come_and_go_without_disturbing_each_other() {
    Lab::starting(1, Limits::default()).run(async |lab| {
        let members = [member(7, &[HOST]), member(300, &[HOST, OTHER_HOST])];
        for (member, device) in members.iter().zip([lab.device.clone(), RamDevice::new(SIZE)]) {
            lab.target.set_export(member.clone());
            lab.target.set_device(&member.id, Some(device));
        }
        lab.target.set_ready();
        let (mut admin, mut io) = Raw::pair(lab, OTHER_HOST, false).await;
        assert_eq!(admin.run(&command(0x06, 0, &[2], 4096)).await.data[..8], [44, 1, 0, 0, 0, 0, 0, 0]);
        assert_ne!(io.run(&command(0x02, 7, &[], 4096)).await.status, 0, "it reads what it is not given");
        assert_eq!(io.run(&command(0x02, 300, &[], 4096)).await.status, 0);
        assert_ne!(admin.run(&command(0x02, 7, &[2 | 127 << 16], 512)).await.status, 0, "it sees another's health");

        let host = lab.connect_to(VOLUME, &Options { namespace: 7, ..Options::new(HOST) }).await.unwrap();
        assert_eq!(host.identity().nguid, members[0].uuid);
        lab.target.set_device(&members[1].id, None);
        assert_eq!((host.next_notice().await, host.is_accessible().await), (Ok(Notice::AnaChanged), Ok(true)));
        lab.target.remove_export(&members[1].id);
        assert_eq!((host.next_notice().await, admin.receive().await), (Ok(Notice::NamespaceChanged), None));

        // Its controller stays, and still its write does not outlive the device.
        lab.device.stall();
        let (written, ()) = futures_util::future::join(host.write(0, filled(1, 4096)), async {
            lab.settle().await;
            lab.target.set_device(&members[0].id, Some(RamDevice::new(SIZE)));
            lab.device.release();
        })
        .await;
        assert!(status(written).is_path_error() && lab.device.is_blank());
        assert_serves(&host).await;
    });
}
