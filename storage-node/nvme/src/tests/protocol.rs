//! Hosts that break the transport's rules.

use futures_util::future::join;

use super::{
    raw::{Raw, command, connect, connect_data, crc32c, get_log, ic_request, in_capsule, patched, read, write},
    *,
};
use crate::{DISCOVERY_NQN, wire::pdu::data_digest};

const INVALID_FIELD: u16 = 1;
const SEQUENCE: (u16, u32) = (2, 0);
const OUT_OF_RANGE: (u16, u32) = (4, 0);
const LIMIT_EXCEEDED: (u16, u32) = (5, 0);

#[test]
fn digests_are_crc32c() {
    let check_value = 0xe306_9283_u32.to_le_bytes();
    assert_eq!(crc32c(b"123456789"), check_value);
    assert_eq!(data_digest(&["123456789"]), check_value);
    assert_eq!(data_digest(&["1234", "", "56789"]), check_value);
}

#[test]
fn a_bad_handshake_is_terminated_with_its_cause() {
    scenario(async |lab| {
        let early_command = Raw::dial(lab).await.capsule(&read(0, 1), &[]);
        for (name, pdu, expected) in [
            ("another protocol", b"GET / HTTP/1.1\r\n\r\n".to_vec(), (INVALID_FIELD, 0)),
            ("a controller's PDU", patched(ic_request(false), 0, &[1]), (INVALID_FIELD, 0)),
            ("header length", patched(ic_request(false), 2, &[64]), (INVALID_FIELD, 2)),
            ("PDU length", patched(ic_request(false), 4, &[132]), (INVALID_FIELD, 4)),
            ("alignment", patched(ic_request(false), 10, &[32]), (INVALID_FIELD, 10)),
            ("version", patched(ic_request(false), 8, &[1]), (6, 8)),
            ("command first", early_command, SEQUENCE),
        ] {
            assert_eq!(Raw::dial(lab).await.provoke(pdu).await, expected, "{name}");
        }
        let mut raw = Raw::greeted(lab, false).await;
        assert_eq!(raw.provoke(raw.capsule(&connect(0, 0), &[0; 8196])).await, LIMIT_EXCEEDED);
    });
}

#[test]
fn a_bad_pdu_is_terminated_with_its_cause_and_other_hosts_carry_on() {
    type Case = (&'static str, fn(&Raw, u16) -> Vec<u8>, (u16, u32));
    fn small_write(io: &Raw) -> Vec<u8> {
        io.capsule(&in_capsule(write(0, 1)), &[1; 4096])
    }
    let cases: [Case; 18] = [
        ("second ICReq", |_, _| ic_request(false), SEQUENCE),
        ("reserved type", |io, _| patched(small_write(io), 0, &[8]), (INVALID_FIELD, 0)),
        ("response", |io, _| io.pdu(5, 0, &[0; 16], &[]), (INVALID_FIELD, 0)),
        ("header digest not agreed", |io, _| patched(small_write(io), 1, &[1]), (INVALID_FIELD, 1)),
        ("data digest not agreed", |io, _| patched(small_write(io), 1, &[2]), (INVALID_FIELD, 1)),
        ("header length", |io, _| patched(small_write(io), 2, &[255]), (INVALID_FIELD, 2)),
        ("data inside the header", |io, _| patched(small_write(io), 3, &[8]), (INVALID_FIELD, 3)),
        ("shorter than its header", |io, _| patched(small_write(io), 4, &[8, 0]), (INVALID_FIELD, 4)),
        ("shorter than its padding", |io, _| patched(small_write(io), 3, &[128, 100, 0]), (INVALID_FIELD, 4)),
        ("4 GiB", |io, _| patched(small_write(io), 4, &[0xff; 4]), LIMIT_EXCEEDED),
        ("oversized capsule", |io, _| io.capsule(&in_capsule(write(0, 9)), &[1; 9 * 4096]), LIMIT_EXCEEDED),
        ("unknown tag", |io, tag| io.host_data(tag + 1, 0, &[1; 8192], true), (INVALID_FIELD, 10)),
        ("other command", |io, tag| patched(io.host_data(tag, 0, &[1; 8192], true), 8, &[9]), (INVALID_FIELD, 8)),
        ("lengths differ", |io, tag| patched(io.host_data(tag, 0, &[1; 8192], true), 16, &[4]), (INVALID_FIELD, 16)),
        ("last too early", |io, tag| io.host_data(tag, 0, &[1; 4096], true), (INVALID_FIELD, 1)),
        ("gap", |io, tag| io.host_data(tag, 4096, &[1; 4096], true), SEQUENCE),
        ("too much", |io, tag| io.host_data(tag, 0, &[1; 8196], true), OUT_OF_RANGE),
        ("wrapping offset", |io, tag| io.host_data(tag, u32::MAX - 3, &[1; 8], false), OUT_OF_RANGE),
    ];
    scenario(async |lab| {
        let bystander = lab.connect(OTHER_HOST).await;
        for (name, build, expected) in cases {
            let (_admin, mut io) = Raw::pair(lab, HOST, false).await;
            let tag = io.begin_write(2).await;
            assert_eq!(io.provoke(build(&io, tag)).await, expected, "{name}");
        }
        assert!(lab.device.is_blank());
        assert_serves(&bystander).await;
    });
}

#[test]
fn a_wrong_header_digest_is_fatal_and_quoted() {
    scenario(async |lab| {
        let (_admin, mut io) = Raw::pair(lab, HOST, true).await;
        let pdu = patched(io.capsule(&read(0, 1), &[]), 48, &[1]);
        assert_eq!(io.provoke(pdu.clone()).await, (3, raw::u32_at(&pdu, 72)));
    });
}

#[test]
fn overrunning_a_queue_is_fatal() {
    scenario(async |lab| {
        let (_admin, mut io) = Raw::pair(lab, HOST, false).await;
        lab.device.stall();
        let pdu = io.capsule(&read(0, 1), &[]);
        io.send(pdu.repeat(32)).await;
        lab.settle().await;
        assert_eq!(lab.device.calls_under_way.get(), 32);
        assert_eq!(io.provoke(pdu).await, SEQUENCE);
    });
}

#[test]
fn a_termination_from_the_host_is_answered_by_closing() {
    scenario(async |lab| {
        let (mut admin, _) = Raw::admin(lab, VOLUME, HOST, 0).await;
        admin.send(admin.pdu(2, 0, &[1; 16], &[])).await;
        assert_eq!(admin.receive().await, None);
    });
}

#[test]
fn padding_is_honoured_in_both_directions() {
    scenario(async |lab| {
        let mut admin = Raw::dial(lab).await;
        admin.send(patched(ic_request(false), 10, &[31])).await;
        admin.receive().await.unwrap();
        let padded = [&[0; 56][..], &connect_data(VOLUME, HOST, 0xffff)].concat();
        admin.send(patched(admin.capsule(&connect(0, 0), &padded), 3, &[128])).await;
        assert_eq!(admin.answer().await.status, 0);
        admin.run(&raw::set_configuration(1)).await;
        admin.submit(&command(6, 0, &[2], 4096)).await;
        let data = admin.receive().await.unwrap();
        assert_eq!((data[3], data.len(), data[128]), (128, 128 + 4096, 1));
    });
}

/// Damages a few PDUs, mostly in their headers, or drops, repeats or cuts them.
fn mutate(mut pdus: Vec<Vec<u8>>, random: &mut fastrand::Rng) -> Vec<u8> {
    for _ in 0..random.u8(1..4) {
        let (index, other) = (random.usize(..pdus.len()), random.usize(..pdus.len()));
        let at = random.usize(..pdus[index].len().min(72));
        match random.u8(..12) {
            0 => pdus[index] = pdus[other].clone(),
            1 => pdus[index].truncate(at + 1),
            2..5 => pdus[index].iter_mut().skip(at).take(random.usize(1..9)).for_each(|byte| *byte = 0xff),
            5..8 => pdus[index][at] = random.u8(..),
            _ => pdus[index][at] ^= 1 << random.u8(..8),
        }
    }
    pdus.concat()
}

fn admin_session(raw: &Raw, subsystem: &str) -> Vec<Vec<u8>> {
    let commands = [
        raw::set_configuration(0x46_0001),
        command(0x7f, 4, &[1, 0], 0),
        command(0x0c, 0, &[], 0),
        command(8, 0, &[7 << 16], 0),
        command(9, 0, &[0x0f, 5000], 0),
        command(0x0a, 0, &[0x81, 1], 16),
        get_log(0x70, 1024, 1024),
    ];
    let identifies = (0..7).map(|structure| command(6, 1, &[structure], 4096));
    let logs = [1, 2, 3, 4, 5, 0x0c].map(|page| get_log(page, 4, 48));
    let opening = [ic_request(false), raw.capsule(&connect(0, 5000), &connect_data(subsystem, HOST, 0xffff))];
    let commands = commands.into_iter().chain(identifies).chain(logs);
    opening.into_iter().chain(commands.map(|command| raw.capsule(&command, &[]))).collect()
}

fn io_session(io: &Raw, tag: u16) -> Vec<Vec<u8>> {
    vec![
        io.host_data(tag, 0, &[1; 4096], false),
        io.capsule(&in_capsule(write(4, 1)), &[2; 4096]),
        io.host_data(tag, 4096, &[3; 4096], true),
        io.capsule(&read(0, 8), &[]),
        io.capsule(&write(0, 16), &[]),
        io.capsule(&command(8, 1, &[5, 0, 3], 0), &[]),
        io.capsule(&in_capsule(command(9, 1, &[0, 4], 16)), &patched(vec![0; 16], 4, &[2])),
        io.capsule(&command(0, 1, &[], 0), &[]),
    ]
}

#[test]
fn mutated_sessions_harm_nobody_and_leak_nothing() {
    // So tight that a single leaked socket or transfer would lock the last check out.
    let limits = Limits { buffer_bytes: 0, connections: 4, ..Limits::default() };
    for seed in 0..20 {
        Lab::serving(seed, limits.clone()).run(async |lab| {
            let mut random = fastrand::Rng::with_seed(seed);
            let bystander = lab.connect(OTHER_HOST).await;
            for round in 0..150 {
                let (admin, mut raw, pdus) = if round % 2 == 0 {
                    let raw = Raw::dial(lab).await;
                    let pdus = admin_session(&raw, if random.bool() { VOLUME } else { DISCOVERY_NQN });
                    (None, raw, pdus)
                } else {
                    let (admin, mut io) = Raw::pair(lab, HOST, random.u8(..8) == 0).await;
                    let tag = io.begin_write(2).await;
                    let pdus = io_session(&io, tag);
                    (Some(admin), io, pdus)
                };
                let stream = raw.stream.clone();
                let drain =
                    lab.runtime.timeout(Duration::from_secs(1), async { while raw.receive().await.is_some() {} });
                let _ = join(stream.write_all(vec![mutate(pdus, &mut random).into()]), drain).await;
                drop((admin, raw, stream));
                lab.settle().await;
            }
            assert_serves(&bystander).await;
            let host = lab.connect(HOST).await;
            host.write(0, filled(1, MIB)).await.unwrap();
        });
    }
}
