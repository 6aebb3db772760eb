//! Persistent reservations, by the bytes of the specification.

use super::{
    raw::{
        DO_NOT_RETRY, Raw, command, connect, connect_data, in_capsule, patched, read, set_configuration, u32_at, write,
    },
    *,
};

const CONFLICT: u16 = 0x83 | DO_NOT_RETRY;
const INVALID_FIELD: u16 = 0x02 | DO_NOT_RETRY;
const PATH_ERROR: u16 = 0x300;
const REGISTER: u8 = 0x0d;
const ACQUIRE: u8 = 0x11;
const RELEASE: u8 = 0x15;

/// Its key and each byte of its host identifier are its number.
struct Member {
    _admin: Raw,
    io: Raw,
    key: u64,
}

impl Member {
    async fn join(lab: &Lab, number: u8) -> Self {
        let host = [HOST, OTHER_HOST, STRANGER][usize::from(number - 1)];
        let data = |controller| patched(connect_data(VOLUME, host, controller), 0, &[number; 16]);
        let (mut admin, mut io) = (Raw::greeted(lab, false).await, Raw::greeted(lab, false).await);
        let controller = admin.run_with(&connect(0, 0), &data(0xffff)).await.result.try_into().unwrap();
        admin.run(&set_configuration(0x46_0001)).await;
        assert_eq!(io.run_with(&connect(1, 0), &data(controller)).await.status, 0);
        Self { _admin: admin, io, key: number.into() }
    }

    async fn send(&mut self, opcode: u8, action: u32, kind: u32, other_key: u64) -> u16 {
        let keys = [self.key, other_key].map(u64::to_le_bytes).concat();
        let keys = &keys[..if opcode == RELEASE { 8 } else { 16 }];
        let command = in_capsule(command(opcode, 1, &[kind << 8 | action], keys.len().try_into().unwrap()));
        self.io.run_with(&command, keys).await.status
    }

    async fn register(&mut self) {
        assert_eq!(self.send(REGISTER, 0, 0, self.key).await, 0);
    }

    /// Whether it may read, and whether it may write.
    async fn rights(&mut self) -> [bool; 2] {
        let statuses = [self.io.run(&read(0, 1)).await, self.io.run_with(&in_capsule(write(0, 1)), &[1; 4096]).await];
        statuses.map(|answer| answer.status == 0 || (assert_eq!(answer.status, CONFLICT), false).1)
    }

    /// The generation, the type, and each registrant's key with whether it holds the reservation.
    async fn report(&mut self) -> (u32, u8, Vec<(u8, bool)>) {
        let data = self.io.run(&command(0x0e, 1, &[127, 1], 512)).await.data;
        let registrants = data[64..].chunks(64).take(data[5].into()).map(|entry| (entry[8], entry[2] == 1));
        (u32_at(&data, 0), data[4], registrants.collect())
    }
}

/// The first two are registered.
async fn three(lab: &Lab) -> [Member; 3] {
    lab.target.set_export(Export { hosts: allowing(&[HOST, OTHER_HOST, STRANGER]), ..export() });
    let mut members = [Member::join(lab, 1).await, Member::join(lab, 2).await, Member::join(lab, 3).await];
    for member in &mut members[..2] {
        member.register().await;
    }
    members
}

#[test]
fn each_type_admits_whom_it_should() {
    let (all, reads, none) = ([true, true], [true, false], [false, false]);
    let types = [(1, reads, reads), (2, none, none), (3, all, reads), (4, all, none), (5, all, reads), (6, all, none)];
    scenario(async |lab| {
        let [mut holder, mut registrant, mut stranger] = three(lab).await;
        for (kind, of_registrant, of_stranger) in types {
            assert_eq!([holder.send(ACQUIRE, 0, kind, 0).await, holder.send(ACQUIRE, 0, kind, 0).await], [0, 0]);
            let rights = [holder.rights().await, registrant.rights().await, stranger.rights().await];
            assert_eq!(rights, [all, of_registrant, of_stranger], "type {kind}");
            assert_eq!(registrant.send(ACQUIRE, 0, kind, 0).await, if kind < 5 { CONFLICT } else { 0 });
            assert_eq!(stranger.send(RELEASE, 0, kind, 0).await, CONFLICT);
            assert_eq!(holder.send(RELEASE, 0, kind % 6 + 1, 0).await, INVALID_FIELD);
            assert_eq!(stranger.report().await, (2, kind.try_into().unwrap(), vec![(1, true), (2, kind >= 5)]));
            assert_eq!((holder.send(RELEASE, 0, kind, 0).await, stranger.rights().await), (0, all));
        }
    });
}

#[test]
fn keys_guard_every_change() {
    scenario(async |lab| {
        let [mut first, mut second, mut stranger] = three(lab).await;
        assert_eq!([first.send(REGISTER, 0, 0, 1).await, first.send(REGISTER, 0, 0, 9).await], [0, CONFLICT]);
        assert_eq!([first.send(REGISTER, 2, 0, 9).await, first.send(ACQUIRE, 0, 5, 0).await], [0, CONFLICT]);
        assert_eq!([first.send(REGISTER, 2 | 8, 0, 1).await, first.send(ACQUIRE, 0, 5, 0).await], [0, 0]);
        assert_eq!([stranger.send(RELEASE, 1, 0, 0).await, second.send(ACQUIRE, 1, 1, 7).await], [CONFLICT; 2]);
        // A reservation of all registrants outlasts the one that made it.
        assert_eq!((first.send(REGISTER, 1, 0, 0).await, first.report().await), (0, (6, 5, vec![(2, true)])));
        assert_eq!((second.send(RELEASE, 1, 0, 0).await, first.report().await), (0, (7, 0, vec![])));
    });
}

#[test]
fn a_write_that_is_under_way_does_not_outlive_a_preemption() {
    scenario(async |lab| {
        let [mut victim, mut successor, _] = three(lab).await;
        assert_eq!(victim.send(ACQUIRE, 0, 3, 0).await, 0);
        lab.device.stall();
        victim.io.send(victim.io.capsule(&in_capsule(write(5, 1)), &[1; 4096])).await;
        lab.settle().await;
        assert_eq!(successor.send(ACQUIRE, 2, 1, victim.key).await, 0);
        lab.device.release();
        assert_eq!((victim.io.answer().await.status, lab.device.is_blank()), (PATH_ERROR, true));
        assert_eq!((victim.rights().await, victim.report().await), ([true, false], (3, 1, vec![(2, true)])));

        // A head that may have been deposed sends the host elsewhere, where it may have its access back.
        lab.device.failure.set(Some(varve_io::BlockError::NotServing));
        assert_eq!(victim.io.run_with(&in_capsule(write(5, 1)), &[1; 4096]).await.status, 0x302);
    });
}

#[test]
fn a_change_that_cannot_be_stored_goes_back_to_its_host_when_a_shared_namespace_moves() {
    Lab::starting(1, Limits::default()).run(async |lab| {
        let export = Export { shared: Some(varve_types::SubsystemId::from_bytes([1; 16])), ..export() };
        lab.target.set_export(export.clone());
        lab.target.set_device(&export.id, Some(lab.device.clone()));
        lab.target.set_ready();
        let mut member = Member::join(lab, 1).await;
        lab.device.is_throttled.set(true);
        let withdraw = async {
            lab.settle().await;
            lab.target.set_device(&export.id, None);
        };
        assert_eq!(futures_util::future::join(member.send(REGISTER, 0, 0, 1), withdraw).await.0, PATH_ERROR);
    });
}
