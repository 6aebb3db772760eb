use std::{net::Ipv4Addr, time::Duration};

use bytes::Bytes;
use futures_util::future::{join, join3};
use varve_io::{BlockDevice, BlockError, Issuer};
use varve_sim::{Sim, SimDisk};

use super::device::RawDevice;

const SIZE: u64 = 4 << 20;

fn with_device(test: impl AsyncFnOnce(&Sim, &SimDisk, RawDevice)) {
    let (sim, disk) = (Sim::new(1), SimDisk::new(SIZE));
    let process = sim.start_process(Ipv4Addr::LOCALHOST.into());
    sim.block_on(test(&sim, &disk, RawDevice::new(process.open(&disk))));
}

fn block(byte: u8) -> Bytes {
    vec![byte; 4096].into()
}

#[test]
fn a_slow_write_of_a_revoked_controller_does_not_land_on_its_successors() {
    with_device(async |sim, disk, device| {
        let (old, new) = (Issuer::default(), Issuer::default());
        disk.set_delay(Duration::from_secs(10));
        let successor = async {
            sim.runtime().sleep(Duration::from_secs(1)).await;
            disk.set_delay(Duration::ZERO);
            old.revoke();
            join(device.write(0, block(2), &new), device.write(4096, block(3), &old)).await
        };
        let (_, outcomes) = join(device.write(0, block(1), &old), successor).await;
        assert_eq!(outcomes, (Ok(()), Err(BlockError::Revoked)));
        assert_eq!(disk.peek(0, 8192), [block(2), block(0)].concat());
    });
}

#[test]
fn without_holes_zeros_are_written_and_discards_are_ignored() {
    with_device(async |_, disk, device| {
        let (issuer, mut model) = (Issuer::default(), vec![7; 3 << 20]);
        disk.poke(0, &model);
        device.discard(0, SIZE, &issuer).await.unwrap();
        device.zero(4096, (2 << 20) + 4096, &issuer).await.unwrap();
        model[4096..(2 << 20) + 8192].fill(0);
        assert!(disk.peek(0, model.len()) == model);
    });
}

#[test]
fn bad_ranges_are_refused_and_a_failed_write_is_the_last() {
    with_device(async |_, disk, device| {
        let issuer = &Issuer::default();
        let (past, short) = (device.write(SIZE, block(1), issuer), device.write(0, block(1).slice(..512), issuer));
        let refusals = join3(past, short, device.zero(4096, u64::MAX - 4095, issuer)).await;
        assert_eq!(<[_; 3]>::from(refusals), [Err(BlockError::OutOfRange); 3]);
        device.write(0, block(1), issuer).await.unwrap();

        disk.set_failing(true);
        assert_eq!(device.read(0, 4096, issuer).await, Err(BlockError::Unrecoverable));
        assert_eq!(device.write(4096, block(2), issuer).await, Err(BlockError::WriteFault));
        disk.set_failing(false);
        assert_eq!(device.write(0, block(3), issuer).await, Err(BlockError::WriteFault));
        assert_eq!(device.read(0, 4096, issuer).await, Ok(vec![block(1)]));
    });
}
