//! nfsd's record of its clients, by which they get their locks back from the next server.
//!
//! This answers the kernel in place of nfsdcld, whose database would be a file among the pods' own. The record is an
//! attribute of the filesystem's root that NFS does not show: a version byte, the volume's id, and each client's name
//! after its length as two little-endian bytes.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read, Write},
    os::fd::AsFd,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    fs::{XattrFlags, fgetxattr, fsetxattr},
    io::Errno,
};
use varve_types::VolumeId;

const ATTRIBUTE: &str = "trusted.varve.nfs-clients";
const VERSION: u8 = 1;
/// What fits in one block of ext4 beside its other attributes.
const MAX_RECORD_BYTES: usize = 3900;

// Version 1 of linux/nfsd/cld.h: a version, a command, a status of 16 bits, a number of 32, and a name after its length.
const MESSAGE_BYTES: usize = 8 + 2 + 1024;
const CREATE: u8 = 0;
const REMOVE: u8 = 1;
const GRACE_DONE: u8 = 3;
const GRACE_START: u8 = 4;
const GET_VERSION: u8 = 5;

type Names = BTreeSet<Vec<u8>>;

fn encode(volume: VolumeId, names: &Names) -> Vec<u8> {
    let entry = |name: &Vec<u8>| [&name.len().to_le_bytes()[..2], name].concat();
    [VERSION].into_iter().chain(volume.to_bytes()).chain(names.iter().flat_map(entry)).collect()
}

/// `None` for that of another volume, as in a clone, or one that cannot be read. Nobody gets a lock back then.
fn decode(volume: VolumeId, record: &[u8]) -> Option<Names> {
    let (mut rest, mut names) = (record.strip_prefix(&[VERSION])?.strip_prefix(&volume.to_bytes())?, Names::new());
    while let Some((len, after)) = rest.split_first_chunk() {
        let (name, after) =
            after.split_at_checked(u16::from_le_bytes(*len).into()).filter(|(it, _)| (1..1024).contains(&it.len()))?;
        (rest, _) = (after, names.insert(name.into()));
    }
    Some(names)
}

pub(super) struct Tracker {
    root: File,
    volume: VolumeId,
    /// Those that may reclaim.
    recorded: Names,
    /// Those that this server has seen. The rest lose their claim when its grace ends.
    present: Names,
}

impl Tracker {
    pub(super) fn open(root: &Path, volume: VolumeId) -> io::Result<Self> {
        let (root, mut record) = (File::open(root)?, vec![0; 64 << 10]);
        let recorded = match fgetxattr(&root, ATTRIBUTE, &mut record[..]) {
            Ok(len) => decode(volume, &record[..len]).unwrap_or_default(),
            Err(Errno::NODATA) => Names::new(),
            Err(error) => return Err(error.into()),
        };
        Ok(Self { root, volume, recorded, present: Names::new() })
    }

    fn store(&mut self, names: Names) -> io::Result<()> {
        let record = encode(self.volume, &names);
        if record.len() > MAX_RECORD_BYTES {
            return Err(Errno::NOSPC.into());
        }
        if names != self.recorded {
            fsetxattr(&self.root, ATTRIBUTE, &record, XattrFlags::empty())?;
            self.root.sync_all()?;
            self.recorded = names;
        }
        Ok(())
    }

    fn act(&mut self, message: &[u8; MESSAGE_BYTES]) -> io::Result<()> {
        let len = usize::from(u16::from_ne_bytes([message[8], message[9]]));
        let name = message[10..MESSAGE_BYTES - 1].get(..len).map(<[u8]>::to_vec).ok_or(Errno::INVAL);
        match message[1] {
            CREATE => self.present.insert(name.clone()?),
            REMOVE => self.present.remove(&name.clone()?),
            GRACE_DONE => return self.store(self.present.clone()),
            GRACE_START | GET_VERSION => return Ok(()),
            _ => return Err(Errno::OPNOTSUPP.into()),
        };
        let mut names = &self.recorded | &self.present;
        names.retain(|other| message[1] == CREATE || Ok(other) != name.as_ref());
        self.store(names)
    }

    /// Answers nfsd from when it makes the pipe until it removes it. `is_tracking` is set once nfsd has the record.
    pub(super) fn run(mut self, pipe: &Path, is_tracking: &AtomicBool, is_called_off: &AtomicBool) -> io::Result<()> {
        // nfsd waits a second for this.
        let mut pipe = loop {
            match File::options().read(true).write(true).open(pipe) {
                Ok(pipe) => break pipe,
                Err(error) if is_called_off.load(Ordering::Relaxed) => return Err(error),
                Err(_) => thread::sleep(Duration::from_millis(5)),
            }
        };
        let mut message = [0; MESSAGE_BYTES];
        loop {
            let mut waited_for = [PollFd::from_borrowed_fd(pipe.as_fd(), PollFlags::IN)];
            match poll(&mut waited_for, None) {
                Ok(_) if waited_for[0].revents().intersects(PollFlags::HUP | PollFlags::ERR) => return Ok(()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            // nfsd waits for ever for the answer to a message that was read whole, even if this process dies. So the last
            // byte stays in the pipe until the answer is ready.
            if pipe.read(&mut message[..MESSAGE_BYTES - 1])? == 0 {
                continue;
            }
            let outcome =
                self.act(&message).inspect_err(|error| tracing::warn!("cannot record an NFS client: {error}"));
            pipe.read_exact(&mut [0])?;
            let mut answer = |status: i32, body: &[u8]| {
                let mut answer = message;
                answer[2..4].copy_from_slice(&i16::try_from(-status).unwrap_or(-1).to_ne_bytes());
                answer[8..8 + body.len()].copy_from_slice(body);
                pipe.write_all(&answer)
            };
            for name in self.recorded.iter().filter(|_| message[1] == GRACE_START) {
                let len = u16::try_from(name.len()).expect("it came with such a length");
                answer(libc::EINPROGRESS, &[&len.to_ne_bytes()[..], name].concat())?;
            }
            is_tracking.fetch_or(message[1] == GRACE_START, Ordering::SeqCst);
            let status = outcome.err().map_or(0, |error| error.raw_os_error().unwrap_or(libc::EIO));
            answer(status, if message[1] == GET_VERSION { &[1] } else { &[] })?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_counts_only_whole_and_for_its_own_volume() {
        let (volume, names) = (VolumeId::from_bytes([1; 16]), Names::from([b"ab".to_vec(), b"c".to_vec()]));
        let record = encode(volume, &names);
        assert_eq!(record, [&[1; 17][..], b"\x02\0ab\x01\0c"].concat());
        assert_eq!(decode(volume, &record), Some(names));
        assert_eq!(decode(VolumeId::from_bytes([2; 16]), &record), None);
        assert_eq!(decode(volume, &record[..record.len() - 1]), None);
    }
}
