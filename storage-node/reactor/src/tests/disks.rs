use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::OpenOptionsExt,
    rc::Rc,
};

use bytes::Bytes;
use futures_util::future::join_all;
use tempfile::NamedTempFile;
use varve_io::{AlignedBuf, Disk};

use crate::Reactor;

const SIZE: usize = 8 << 20;

pub(super) fn temporary_disk(reactor: &Reactor) -> (NamedTempFile, Rc<dyn Disk>) {
    let temporary = NamedTempFile::new().unwrap();
    temporary.as_file().set_len(SIZE as u64).unwrap();
    let file = File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(&temporary).unwrap();
    (temporary, reactor.disk(file, SIZE as u64))
}

fn filled(byte: u8, len: usize) -> Bytes {
    AlignedBuf::padded(&vec![byte; len])
}

#[test]
fn random_io_agrees_with_a_byte_array_and_with_blocking_reads() {
    let reactor = Reactor::new().unwrap();
    let (file, disk) = temporary_disk(&reactor);
    let (mut rng, mut model) = (fastrand::Rng::with_seed(1), vec![0; SIZE]);
    for _ in 0..100 {
        let len = rng.usize(1..64) * 4096;
        let offset = rng.usize(..=(SIZE - len) / 4096) * 4096;
        if rng.bool() {
            rng.fill(&mut model[offset..offset + len]);
            let data = AlignedBuf::padded(&model[offset..offset + len]);
            reactor.block_on(disk.write_durable(offset as u64, data)).unwrap();
        } else {
            assert!(reactor.block_on(disk.read(offset as u64, len)).unwrap()[..] == model[offset..offset + len]);
        }
    }
    assert!(fs::read(&file).unwrap() == model);
}

#[test]
fn more_operations_than_the_ring_holds_all_complete() {
    let reactor = Reactor::new().unwrap();
    let (_file, disk) = temporary_disk(&reactor);
    reactor.block_on(disk.write_durable(4096, filled(7, 4096))).unwrap();
    let reads = (0..2000_u64).map(|index| disk.read(index % 2 * 4096, 4096));
    for (index, data) in reactor.block_on(join_all(reads)).into_iter().enumerate() {
        assert_eq!(data.unwrap()[..], [[0, 7][index % 2]; 4096]);
    }
}

#[test]
fn abandoned_writes_keep_their_buffers_and_file_until_the_reactor_has_drained() {
    let reactor = Reactor::new().unwrap();
    let (file, disk) = temporary_disk(&reactor);
    // More than the device's depth. A buffer freed early would be recycled for the next write.
    let pattern = || (1..=u8::MAX).cycle().take(300);
    for (sector, byte) in (0..).zip(pattern()) {
        drop(disk.write_durable(sector * 4096, filled(byte, 4096)));
    }
    drop((disk, reactor));
    let contents = fs::read(&file).unwrap();
    assert!(contents.chunks(4096).zip(pattern()).all(|(sector, byte)| sector == [byte; 4096]));
}

#[test]
fn bad_ranges_shrunken_files_and_refused_writes_are_errors() {
    let reactor = Reactor::new().unwrap();
    let (file, disk) = temporary_disk(&reactor);
    let read_error = |offset, len| reactor.block_on(disk.read(offset, len)).err().unwrap().kind();
    assert_eq!(read_error(512, 4096), ErrorKind::InvalidInput);
    assert_eq!(read_error(u64::MAX - 4095, 8192), ErrorKind::InvalidInput);
    let past_the_end = reactor.block_on(disk.write_durable(SIZE as u64, filled(1, 4096)));
    assert_eq!(past_the_end.unwrap_err().kind(), ErrorKind::InvalidInput);

    file.as_file().set_len(4096).unwrap();
    assert_eq!(read_error(0, 8192), ErrorKind::UnexpectedEof);

    let read_only = reactor.disk(File::open(&file).unwrap(), 4096);
    let refused = reactor.block_on(read_only.write_durable(0, filled(1, 4096)));
    assert_eq!(refused.unwrap_err().raw_os_error(), Some(libc::EBADF));
}
