//! A host that says anything, on three connections to a real NVMe/TCP target.
//!
//! The first step sets up. Its action's bit 0 turns digests on, and the next two bits say how far an honest host gets
//! before the script takes over: nowhere, past the greetings, to a controller with one I/O queue, or to discovery.
//!
//! The block device must be asked only for whole blocks within it, and another host must be served afterwards.

use std::{
    cell::{Cell, RefCell},
    net::{IpAddr, Ipv4Addr, SocketAddr},
    rc::Rc,
    time::Duration,
};

use bytes::Bytes;
use crc_fast::CrcAlgorithm;
use varve_io::{BlockDevice, BlockError, Inbox, Issuer, LocalFuture, Outbox, Runtime};
use varve_nvme::{
    DISCOVERY_NQN, Export, Limits, Target,
    host::{Controller, Options},
};
use varve_sim::{Process, Sim};
use varve_types::{PeerKey, Reservations};

use crate::{
    Tally,
    input::{length, patch, script, steps, take},
};

const PATH: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1)), 4420);
const VOLUME: &str = "nqn.2026-01.io.varve:volume";
const HOST: &str = "nqn.2026-01.io.varve:host";
/// In the first step's action: the host has to pass DH-HMAC-CHAP, so all that it sends goes to that exchange.
const AUTHENTICATES: u8 = 0x80;
const BYSTANDER: &str = "nqn.2026-01.io.varve:bystander";
const SIZE_BYTES: u64 = 1 << 30;
const FIRST_CONTROLLER: u16 = 100;

// A step's action: the connection in the low two bits, and one of these above them.
const RAW: u8 = 0;
/// A type, flags, a count of zero dwords to add to the data, the rest of the header, and data.
const FRAMED: u8 = 1;
const WAIT: u8 = 2;
const HANG_UP: u8 = 3;
/// Not the host's doing: the volume stops being served here, or begins to again.
const TOGGLE_DEVICE: u8 = 4;

const ADMIN: u8 = 0;
const IO: u8 = 1;

const TERMINATION: u8 = 3;
const CAPSULE: u8 = 4;
const RESPONSE: u8 = 5;
const HOST_DATA: u8 = 6;

/// Holds nothing, and checks what it is asked.
struct Strict(Rc<dyn Runtime>, RefCell<Rc<Reservations>>);

impl Strict {
    fn check(&self, offset: u64, len: u64) -> LocalFuture<'static, Result<(), BlockError>> {
        assert!(offset.is_multiple_of(4096) && len.is_multiple_of(4096) && len > 0, "{len} bytes at {offset}");
        assert!(offset.checked_add(len).is_some_and(|end| end <= SIZE_BYTES), "{len} bytes at {offset}");
        let latency = self.0.sleep(Duration::from_millis(1));
        Box::pin(async move {
            latency.await;
            Ok(())
        })
    }
}

impl BlockDevice for Strict {
    fn size_bytes(&self) -> u64 {
        SIZE_BYTES
    }

    fn read<'a>(&'a self, offset: u64, len: u32, _: &'a Issuer) -> LocalFuture<'a, Result<Vec<Bytes>, BlockError>> {
        Box::pin(async move { self.check(offset, len.into()).await.map(|()| vec![vec![0; len as usize].into()]) })
    }

    fn write<'a>(&'a self, offset: u64, data: Bytes, _: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        self.check(offset, data.len() as u64)
    }

    fn zero<'a>(&'a self, offset: u64, len: u64, _: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        self.check(offset, len)
    }

    fn reservations(&self) -> Rc<Reservations> {
        self.1.borrow().clone()
    }

    fn keep<'a>(&'a self, reservations: Reservations, issuer: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(async move { self.confirm(issuer).await.map(|()| _ = self.1.replace(Rc::new(reservations))) })
    }

    fn confirm<'a>(&'a self, _: &'a Issuer) -> LocalFuture<'a, Result<(), BlockError>> {
        Box::pin(async { Ok(()) })
    }
}

pub(crate) fn run(input: &[u8]) -> Tally {
    let sim = Sim::new(1);
    let (node, host) = (sim.start_process(PATH.ip()), sim.start_process([10, 0, 0, 2].into()));
    let (target, device) =
        (Target::new(node.runtime(), Limits::default()), Rc::new(Strict(node.runtime(), RefCell::default())));
    node.runtime().spawn(target.clone().serve(node.network().listen(PATH).unwrap()));
    let mut export = Export::plain(VOLUME, uuid::Uuid::from_u128(1), SIZE_BYTES, &[HOST, BYSTANDER], PATH);
    export.controller_ids = FIRST_CONTROLLER..=199;
    if steps(input).next().is_some_and(|(setup, _)| setup & AUTHENTICATES != 0) {
        export.hosts.get_mut(HOST).unwrap().keys = Some(PeerKey([1; 32]).chap_keys(VOLUME, HOST));
    }
    let id = &export.id.clone();
    target.set_export(export);
    target.set_device(id, Some(device.clone()));
    target.set_ready();

    let (runtime, tally, mut steps) = (host.runtime(), Rc::new(Cell::default()), steps(input));
    let setup = steps.next().map_or(0, |(action, _)| action);
    let digests = setup & 1 == 1;
    let prelude = prelude(digests, setup >> 1 & 3);
    sim.block_on(async {
        let connections = [dial(&host, &tally).await, dial(&host, &tally).await, dial(&host, &tally).await];
        for (action, mut rest) in prelude.iter().map(|(action, rest)| (*action, &rest[..])).chain(steps) {
            let connection = &connections[usize::from(action & 3) % connections.len()];
            match action >> 2 & 7 {
                RAW => connection.send(Bytes::copy_from_slice(rest)),
                WAIT => runtime.sleep(Duration::from_millis(u16::from_le_bytes(take(&mut rest)).into())).await,
                HANG_UP => connection.close(),
                TOGGLE_DEVICE => target.set_device(id, target.device(id).is_none().then(|| device.clone() as _)),
                _ => connection.send(frame(rest, digests)),
            }
        }
        runtime.sleep(Duration::from_millis(500)).await;
        let tally = tally.get();

        target.set_device(id, Some(device.clone()));
        // The host may have reserved the volume, as is its right.
        device.1.take();
        let options = Options { depth: 1, ..Options::new(BYSTANDER) };
        let bystander = Controller::connect(runtime.clone(), &*host.network(), PATH, VOLUME, &options).await.unwrap();
        bystander.write(0, vec![1; 4096].into()).await.unwrap();
        tally
    })
}

/// Takes whatever the target sends, which must be PDUs, and counts its verdicts.
async fn dial(host: &Process, tally: &Rc<Cell<Tally>>) -> Rc<Outbox> {
    let stream = host.network().connect(PATH).await.unwrap();
    let (mut inbox, tally) = (Inbox::new(stream.clone()), tally.clone());
    host.runtime().spawn(async move {
        while let Ok(header) = inbox.peek(8).await {
            let len = u32::from_le_bytes(take(&mut &header[4..])) as usize;
            assert!(header[0] % 2 == 1 && header[0] <= 9 && (24..2 << 20).contains(&len), "{header:?}");
            match inbox.take(len).await.as_deref() {
                Ok(pdu @ [RESPONSE, ..]) => tally.update(|tally| tally.with(pdu[22] >> 1 == 0 && pdu[23] == 0)),
                Ok([TERMINATION, ..]) => tally.update(|tally| tally.with(false)),
                Ok(_) => {}
                Err(_) => return,
            }
        }
    });
    Outbox::start(&*host.runtime(), stream)
}

fn frame(mut rest: &[u8], digests: bool) -> Bytes {
    let digest = |bytes: &[u8]| crc_fast::checksum(CrcAlgorithm::Crc32Iscsi, bytes).to_le_bytes()[..4].to_vec();
    let ([kind, flags], zero_dwords) = (take(&mut rest), u16::from_le_bytes(take(&mut rest)));
    let (header, header_bytes) =
        if kind == CAPSULE { (take::<64>(&mut rest).to_vec(), 72) } else { (take::<16>(&mut rest).to_vec(), 24) };
    let data = [rest, &vec![0; usize::from(zero_dwords) * 4]].concat();
    let (header_digest, data_digest) = (u8::from(digests), u8::from(digests && !data.is_empty()));
    let data_start = header_bytes + 4 * header_digest;
    let mut pdu = vec![kind, flags ^ header_digest ^ data_digest << 1, header_bytes];
    pdu.push(if data.is_empty() { 0 } else { data_start });
    pdu.extend(length(usize::from(data_start + 4 * data_digest) + data.len()).iter().chain(&header));
    pdu.extend(digests.then(|| digest(&pdu)).iter().flatten());
    pdu.extend_from_slice(&data);
    pdu.extend((data_digest == 1).then(|| digest(&data)).iter().flatten());
    pdu.into()
}

type Step = (u8, Vec<u8>);

fn wait() -> Step {
    (WAIT << 2, vec![50, 0])
}

/// `dwords` start at dword 10. `len` bytes move in the capsule if `data` is some, filled up with zeros.
fn command(connection: u8, id: u8, opcode: u8, namespace: u32, dwords: &[u32], len: u16, data: Option<&[u8]>) -> Step {
    let mut entry = [0; 64];
    patch(&mut entry, 0, &[opcode, 0x40, id, 0]);
    patch(&mut entry, 4, &namespace.to_le_bytes());
    patch(&mut entry, 32, &len.to_le_bytes());
    entry[39] = if data.is_some() { 0x01 } else { 0x5a };
    patch(&mut entry, 40, &dwords.iter().flat_map(|dword| dword.to_le_bytes()).collect::<Vec<_>>());
    let zero_dwords = length(data.map_or(0, |data| (usize::from(len) - data.len()) / 4));
    (FRAMED << 2 | connection, [&[CAPSULE, 0], &zero_dwords[..2], &entry, data.unwrap_or_default()].concat())
}

fn connect(queue: u8, subsystem: &str) -> Step {
    let mut data = [0; 544];
    patch(&mut data, 16, &if queue == ADMIN { u16::MAX } else { FIRST_CONTROLLER }.to_le_bytes());
    patch(&mut data, 256, subsystem.as_bytes());
    patch(&mut data, 512, HOST.as_bytes());
    command(queue, 0, 0x7f, 1, &[u32::from(queue) << 16, 31, 5000], 1024, Some(&data))
}

fn prelude(digests: bool, stage: u8) -> Vec<Step> {
    let mut greeting = vec![0; 128];
    patch(&mut greeting, 0, &[0, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, if digests { 3 } else { 0 }]);
    let mut steps = Vec::new();
    if stage >= 1 {
        steps.extend((0..3).map(|connection| (RAW << 2 | connection, greeting.clone())).chain([wait()]));
    }
    if stage >= 2 {
        let enable = command(ADMIN, 1, 0x7f, 0, &[0, 0x14, 0x46_0001], 0, None);
        steps.extend([connect(ADMIN, if stage == 2 { VOLUME } else { DISCOVERY_NQN }), wait(), enable, wait()]);
    }
    if stage == 2 {
        steps.extend([connect(IO, VOLUME), wait()]);
    }
    steps
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let log = |id, page: u32| command(ADMIN, id, 0x02, u32::MAX, &[127 << 16 | page], 512, None);
    let admin = vec![
        command(ADMIN, 2, 0x06, 0, &[1], 4096, None),
        command(ADMIN, 3, 0x06, 1, &[0], 4096, None),
        command(ADMIN, 4, 0x0a, 0, &[7], 0, None),
        command(ADMIN, 5, 0x09, 0, &[0x0b, 1 << 8], 0, None),
        command(ADMIN, 6, 0x0c, 0, &[], 0, None),
        command(ADMIN, 7, 0x18, 0, &[], 0, None),
        command(ADMIN, 8, 0x7f, 4, &[0, 0x1c], 0, None),
        log(9, 0x02),
        log(10, 0x0c),
    ];
    let range = [0, 0, 0, 0, 8, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0];
    let io = vec![
        command(IO, 1, 0x02, 1, &[5, 0, 1], 8192, None),
        command(IO, 2, 0x01, 1, &[5, 0, 0], 4096, Some(&[])),
        command(IO, 3, 0x00, 1, &[], 0, None),
        command(IO, 4, 0x08, 1, &[5, 0, 7], 0, None),
        command(IO, 5, 0x09, 1, &[0, 4], 16, Some(&range)),
    ];
    let half = |flags, offset: u32| {
        let header = [7, offset, 4096, 0].map(u32::to_le_bytes).concat();
        (FRAMED << 2 | IO, [&[HOST_DATA, flags, 0, 4][..], &header].concat())
    };
    let solicited = vec![command(IO, 7, 0x01, 1, &[0, 0, 1], 8192, None), wait(), half(0, 0), half(4, 4096)];

    let mut seeds = Vec::new();
    for digests in [false, true] {
        let scripts = [(0, prelude(digests, 2)), (2, admin.clone()), (2, io.clone()), (2, solicited.clone())];
        for (stage, steps) in scripts.into_iter().chain([(3, vec![log(2, 0x70)])]) {
            seeds.push(script([(stage << 1 | u8::from(digests), Vec::new())].into_iter().chain(steps)));
        }
    }
    seeds
}
