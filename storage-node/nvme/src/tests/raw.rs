//! A host that builds and reads PDUs by the specification's byte offsets, and shares no code with the codec.

use std::rc::Rc;

use bytes::Bytes;
use varve_io::{Inbox, Stream};

use super::{Lab, PATH, VOLUME};

pub(super) const DO_NOT_RETRY: u16 = 0x4000;

/// Bit by bit, from the definition.
pub(super) fn crc32c(bytes: &[u8]) -> [u8; 4] {
    let shift = |crc: u32, _| (crc >> 1) ^ if crc & 1 == 1 { 0x82f6_3b78 } else { 0 };
    (!bytes.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift))).to_le_bytes()
}

pub(super) fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(bytes[at..at + 2].try_into().unwrap())
}

pub(super) fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap())
}

pub(super) fn patched(mut bytes: Vec<u8>, at: usize, patch: &[u8]) -> Vec<u8> {
    bytes[at..at + patch.len()].copy_from_slice(patch);
    bytes
}

pub(super) fn ic_request(digests: bool) -> Vec<u8> {
    patched(vec![0; 128], 0, &[0, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, if digests { 3 } else { 0 }])
}

/// With command id 7. `dwords` start at dword 10, and `len` bytes move in data PDUs.
pub(super) fn command(opcode: u8, namespace: u32, dwords: &[u32], len: u32) -> Vec<u8> {
    let entry = patched(vec![0; 64], 0, &[opcode, 0x40, 7, 0]);
    let entry = patched(entry, 4, &namespace.to_le_bytes());
    let entry = patched(patched(entry, 32, &len.to_le_bytes()), 39, &[0x5a]);
    patched(entry, 40, &dwords.iter().flat_map(|dword| dword.to_le_bytes()).collect::<Vec<_>>())
}

pub(super) fn read(block: u32, blocks: u32) -> Vec<u8> {
    command(0x02, 1, &[block, 0, blocks - 1], blocks * 4096)
}

pub(super) fn write(block: u32, blocks: u32) -> Vec<u8> {
    command(0x01, 1, &[block, 0, blocks - 1], blocks * 4096)
}

pub(super) fn in_capsule(command: Vec<u8>) -> Vec<u8> {
    patched(command, 39, &[0x01])
}

pub(super) fn get_log(page: u32, offset: u32, len: u32) -> Vec<u8> {
    let last = len / 4 - 1;
    command(0x02, u32::MAX, &[last << 16 | page, last >> 16, offset], len)
}

pub(super) fn set_configuration(value: u32) -> Vec<u8> {
    command(0x7f, 0, &[0, 0x14, value], 0)
}

pub(super) fn connect(queue: u32, keep_alive_ms: u32) -> Vec<u8> {
    in_capsule(command(0x7f, 1, &[queue << 16, 31, keep_alive_ms], 1024))
}

pub(super) fn connect_data(subsystem: &str, host: &str, controller: u16) -> Vec<u8> {
    let data = patched(vec![0; 1024], 16, &controller.to_le_bytes());
    patched(patched(data, 256, subsystem.as_bytes()), 512, host.as_bytes())
}

#[derive(Debug, Default)]
pub(super) struct Answer {
    /// With the Do Not Retry bit.
    pub(super) status: u16,
    pub(super) result: u32,
    pub(super) queue_head: u16,
    pub(super) command: u16,
    pub(super) data: Vec<u8>,
}

pub(super) struct Raw {
    pub(super) stream: Rc<dyn Stream>,
    inbox: Inbox,
    pub(super) digests: bool,
}

impl Raw {
    pub(super) async fn dial(lab: &Lab) -> Self {
        Self::over(lab.network.connect(PATH).await.unwrap())
    }

    pub(super) fn over(stream: Rc<dyn Stream>) -> Self {
        Self { inbox: Inbox::new(stream.clone()), stream, digests: false }
    }

    pub(super) async fn greeted(lab: &Lab, digests: bool) -> Self {
        let mut raw = Self::dial(lab).await;
        raw.send(ic_request(digests)).await;
        let expected = [1, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, if digests { 3 } else { 0 }, 0, 0, 0x10, 0];
        assert_eq!(raw.receive().await.unwrap(), patched(vec![0; 128], 0, &expected));
        raw.digests = digests;
        raw
    }

    /// An enabled controller's admin queue, and its id.
    pub(super) async fn admin(lab: &Lab, subsystem: &str, host: &str, keep_alive_ms: u32) -> (Self, u16) {
        let mut raw = Self::greeted(lab, false).await;
        let joined = raw.run_with(&connect(0, keep_alive_ms), &connect_data(subsystem, host, 0xffff)).await;
        assert_eq!(joined.status, 0);
        assert_eq!(raw.run(&set_configuration(0x46_0001)).await.status, 0);
        (raw, joined.result.try_into().unwrap())
    }

    pub(super) async fn io(lab: &Lab, host: &str, controller: u16, queue: u32, digests: bool) -> Self {
        let mut raw = Self::greeted(lab, digests).await;
        assert_eq!(raw.run_with(&connect(queue, 0), &connect_data(VOLUME, host, controller)).await.status, 0);
        raw
    }

    /// An admin queue and an I/O queue of 32 entries, without a keep-alive timer.
    pub(super) async fn pair(lab: &Lab, host: &str, digests: bool) -> (Self, Self) {
        let (admin, controller) = Self::admin(lab, VOLUME, host, 0).await;
        (admin, Self::io(lab, host, controller, 1, digests).await)
    }

    pub(super) fn pdu(&self, kind: u8, flags: u8, body: &[u8], data: &[u8]) -> Vec<u8> {
        let (header_digest, data_digest) = (u8::from(self.digests), u8::from(self.digests && !data.is_empty()));
        let header_len = u8::try_from(8 + body.len()).unwrap();
        let data_start = header_len + 4 * header_digest;
        let len = u32::from(data_start + 4 * data_digest) + u32::try_from(data.len()).unwrap();
        let flags = flags | header_digest | data_digest << 1;
        let mut pdu = vec![kind, flags, header_len, if data.is_empty() { 0 } else { data_start }];
        pdu.extend(len.to_le_bytes().iter().chain(body));
        pdu.extend(self.digests.then(|| crc32c(&pdu)).iter().flatten().chain(data));
        pdu.extend((data_digest == 1).then(|| crc32c(data)).iter().flatten());
        pdu
    }

    pub(super) fn capsule(&self, command: &[u8], data: &[u8]) -> Vec<u8> {
        self.pdu(4, 0, command, data)
    }

    /// An H2CData for command 7.
    pub(super) fn host_data(&self, tag: u16, offset: u32, data: &[u8], last: bool) -> Vec<u8> {
        let len = u32::try_from(data.len()).unwrap();
        let body = [7 | u32::from(tag) << 16, offset, len, 0].map(u32::to_le_bytes).concat();
        self.pdu(6, if last { 4 } else { 0 }, &body, data)
    }

    /// The target may close the connection at any point.
    pub(super) async fn send(&self, bytes: Vec<u8>) {
        let _ = self.stream.write_all(vec![bytes.into()]).await;
    }

    /// `None` once the connection has closed.
    pub(super) async fn receive(&mut self) -> Option<Bytes> {
        let len = u32_at(self.inbox.peek(8).await.ok()?, 4);
        let pdu = self.inbox.take(len as usize).await.ok()?;
        if self.digests && pdu[0] != 3 {
            let header_len = usize::from(pdu[2]);
            assert_eq!((pdu[1] & 1, &pdu[header_len..][..4]), (1, &crc32c(&pdu[..header_len])[..]));
        }
        Some(pdu)
    }

    /// The next response, and the data before it.
    pub(super) async fn answer(&mut self) -> Answer {
        let mut data = Vec::new();
        let mut pdu = self.receive().await.expect("the connection stays open");
        if pdu[0] == 7 {
            assert_eq!(pdu[1] & 0xc, 4, "the data is marked last, and with flow control not as a success");
            let (payload, digest) = pdu[pdu[3].into()..].split_at(u32_at(&pdu, 16) as usize);
            assert_eq!(digest, if self.digests { crc32c(payload).to_vec() } else { Vec::new() });
            data = payload.to_vec();
            pdu = self.receive().await.unwrap();
        }
        assert_eq!(pdu[..4], [5, u8::from(self.digests), 24, 0]);
        let (result, queue_head, command) = (u32_at(&pdu, 8), u16_at(&pdu, 16), u16_at(&pdu, 20));
        Answer { status: u16_at(&pdu, 22) >> 1, result, queue_head, command, data }
    }

    pub(super) async fn submit(&self, command: &[u8]) {
        self.send(self.capsule(command, &[])).await;
    }

    pub(super) async fn run(&mut self, command: &[u8]) -> Answer {
        self.run_with(command, &[]).await
    }

    pub(super) async fn run_with(&mut self, command: &[u8], data: &[u8]) -> Answer {
        self.send(self.capsule(command, data)).await;
        self.answer().await
    }

    /// Submits a write of `blocks` blocks, and returns the tag of its R2T.
    pub(super) async fn begin_write(&mut self, blocks: u32) -> u16 {
        self.submit(&write(0, blocks)).await;
        let r2t = self.receive().await.unwrap();
        assert_eq!((r2t[0], u16_at(&r2t, 8), u32_at(&r2t, 12), u32_at(&r2t, 16)), (9, 7, 0, blocks * 4096));
        u16_at(&r2t, 10)
    }

    /// Sends `pdu`, and returns the status and information of the termination that must end the connection.
    pub(super) async fn provoke(&mut self, pdu: Vec<u8>) -> (u16, u32) {
        self.send(pdu.clone()).await;
        let termination = self.receive().await.expect("a termination comes before the close");
        assert_eq!(termination[..4], [3, 0, 24, 0]);
        assert!((32..=152).contains(&termination.len()) && pdu.starts_with(&termination[24..]));
        assert_eq!(self.receive().await, None);
        (u16_at(&termination, 8), u32_at(&termination, 10))
    }
}
