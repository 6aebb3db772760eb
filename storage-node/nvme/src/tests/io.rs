//! Commands on I/O queues.

use futures_util::future::{join, join_all};
use varve_io::BlockError;

use super::{
    raw::{DO_NOT_RETRY, Raw, command, in_capsule, patched, read, write},
    *,
};

#[test]
fn a_namespace_acts_like_a_byte_array() {
    const REGION_BLOCKS: u32 = 300;
    for seed in 0..6 {
        Lab::serving(seed, Limits::default()).run(async |lab| {
            let options = Options { digests: seed % 2 == 0, ..Options::new(HOST) };
            let host = &lab.connect_to(VOLUME, &options).await.unwrap();
            let exercise = async |region: u64| {
                let mut random = fastrand::Rng::with_seed(seed << 8 | region);
                let mut model = vec![0; REGION_BLOCKS as usize * 4096];
                for _ in 0..25 {
                    let blocks = random.choice([1, 2, 8, 9, 33, 256]).unwrap();
                    let (start, len) = (random.u32(..=REGION_BLOCKS - blocks) * 4096, blocks * 4096);
                    let offset = (region << 24) + u64::from(start);
                    let expected = &mut model[start as usize..][..len as usize];
                    match random.u8(..8) {
                        0..3 => assert!(host.read(offset, len).await.unwrap() == *expected),
                        3..6 => {
                            random.fill(expected);
                            host.write(offset, Bytes::copy_from_slice(expected)).await.unwrap();
                        }
                        6 => {
                            expected.fill(0);
                            host.write_zeroes(offset, len.into()).await.unwrap();
                        }
                        _ => {
                            expected.fill(0);
                            let each_block = (offset..offset + u64::from(len)).step_by(4096).map(|at| at..at + 4096);
                            host.deallocate(&each_block.collect::<Vec<_>>()).await.unwrap();
                        }
                    }
                }
                host.flush().await.unwrap();
                assert!(host.read(region << 24, MIB).await.unwrap() == model[..MIB as usize]);
            };
            join_all((0..4).map(exercise)).await;
        });
    }
}

#[test]
fn blocks_beyond_32_bits_are_addressed() {
    scenario(async |lab| {
        lab.device.size_bytes.set(1 << 50);
        lab.target.set_export(Export { size_bytes: 1 << 50, ..export() });
        let host = lab.connect(HOST).await;
        host.write((1 << 44) + 4096, filled(1, 4096)).await.unwrap();
        assert_eq!(host.read(4096, 4096).await.unwrap(), filled(0, 4096));
        let (_admin, mut io) = Raw::pair(lab, OTHER_HOST, false).await;
        assert_eq!(io.run(&command(2, 1, &[1, 1, 0], 4096)).await.data, filled(1, 4096));
    });
}

#[test]
fn the_data_of_two_writes_may_interleave_in_many_pdus() {
    scenario(async |lab| {
        let (_admin, mut io) = Raw::pair(lab, HOST, true).await;
        let data: Vec<u8> = (0..=250).cycle().take(3 * 4096).collect();
        let (short, long) = (io.begin_write(1).await, io.begin_write(3).await);
        io.send(io.host_data(long, 0, &data[..100], false)).await;
        io.send(io.host_data(short, 0, &[9; 4096], true)).await;
        assert_eq!(io.answer().await.status, 0);
        io.send(io.host_data(long, 100, &data[100..8192], false)).await;
        io.send(io.host_data(long, 8192, &data[8192..], true)).await;
        assert_eq!(io.answer().await.status, 0);
        assert_eq!(io.run(&read(0, 3)).await.data, data);
    });
}

#[test]
fn damaged_data_fails_its_command_alone_and_is_not_written() {
    scenario(async |lab| {
        let (_admin, mut io) = Raw::pair(lab, HOST, true).await;
        io.send(patched(io.capsule(&in_capsule(write(0, 1)), &[1; 4096]), 500, &[2])).await;
        assert_eq!(io.answer().await.status, 0x22);

        let tag = io.begin_write(2).await;
        io.send(patched(io.host_data(tag, 0, &[1; 4096], false), 500, &[2])).await;
        io.send(io.host_data(tag, 4096, &[1; 4096], true)).await;
        assert_eq!(io.answer().await.status, 0x22);
        assert!(lab.device.is_blank());
        assert_eq!(io.run_with(&in_capsule(write(0, 1)), &[1; 4096]).await.status, 0);
    });
}

#[test]
fn invalid_commands_get_their_status_and_never_reach_the_device() {
    let end = u32::try_from(SIZE / 4096).unwrap();
    let ranges = |ranges: &[[u32; 4]]| ranges.concat().into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>();
    let cases = [
        ("unknown opcode", command(0x05, 1, &[], 0), vec![], 0x01),
        ("property on an I/O queue", command(0x7f, 4, &[], 0), vec![], 0x01),
        ("fused", patched(read(0, 1), 1, &[0x41]), vec![], 0x02),
        ("PRP", patched(read(0, 1), 1, &[0]), vec![], 0x02),
        ("above MDTS", read(0, 257), vec![], 0x02),
        ("other namespace", patched(read(0, 1), 4, &[2]), vec![], 0x0b),
        ("short SGL", patched(read(0, 2), 32, &[0, 0x10]), vec![], 0x0f),
        ("short capsule", in_capsule(write(0, 2)), vec![1; 4096], 0x0f),
        ("empty capsule", in_capsule(write(0, 1)), vec![], 0x0f),
        ("fewer ranges than stated", in_capsule(command(9, 1, &[1, 4], 16)), vec![0; 16], 0x0f),
        ("huge range list", command(9, 1, &[0, 4], u32::MAX), vec![], 0x0f),
        ("keyed SGL", patched(read(0, 1), 39, &[0x40]), vec![], 0x11),
        ("unannounced capsule data", write(0, 1), vec![1; 4096], 0x11),
        ("capsule offset", patched(in_capsule(write(0, 1)), 24, &[16]), vec![1; 4096], 0x16),
        ("read past the end", read(end - 1, 2), vec![], 0x80),
        ("write past the end", write(end, 16), vec![], 0x80),
        ("wrapping address", command(8, 1, &[u32::MAX, u32::MAX, 1], 0), vec![], 0x80),
        ("one bad range", in_capsule(command(9, 1, &[1, 4], 32)), ranges(&[[0, 1, 0, 0], [0, 1, end, 0]]), 0x80),
    ];
    scenario(async |lab| {
        let (_admin, mut io) = Raw::pair(lab, HOST, false).await;
        for (name, command, data, expected) in cases {
            assert_eq!(io.run_with(&command, &data).await.status, expected | DO_NOT_RETRY, "{name}");
        }
        let hint = in_capsule(command(9, 1, &[0, 3], 16));
        assert_eq!(io.run_with(&hint, &ranges(&[[0, 1, 0, 0]])).await.status, 0);
        assert!(lab.device.issuers.borrow().is_empty());
        assert_eq!(io.run(&read(end - 1, 1)).await.status, 0);
    });
}

#[test]
fn only_final_device_errors_forbid_a_retry() {
    scenario(async |lab| {
        let (_admin, mut io) = Raw::pair(lab, HOST, false).await;
        for (error, expected) in [
            (BlockError::OutOfRange, 0x080 | DO_NOT_RETRY),
            (BlockError::CapacityExceeded, 0x081 | DO_NOT_RETRY),
            (BlockError::Unrecoverable, 0x281 | DO_NOT_RETRY),
            (BlockError::NotServing, 0x302),
            (BlockError::Revoked, 0x300),
        ] {
            lab.device.failure.set(Some(error));
            let answer = io.run(&read(0, 1)).await;
            assert_eq!((answer.status, answer.data.len()), (expected, 0));
            assert_eq!(io.run_with(&in_capsule(write(0, 1)), &[1; 4096]).await.status, expected);
            assert_eq!(io.run(&command(8, 1, &[], 0)).await.status, expected);
        }
    });
}

#[test]
fn io_beyond_a_device_that_has_yet_to_grow_is_a_path_error() {
    scenario(async |lab| {
        lab.target.set_export(Export { size_bytes: 2 * SIZE, ..export() });
        let host = lab.connect(HOST).await;
        assert_eq!(status(host.write(SIZE, filled(1, 4096)).await), Status::ANA_INACCESSIBLE);
        lab.device.size_bytes.set(2 * SIZE);
        host.write(SIZE, filled(1, 4096)).await.unwrap();
    });
}

#[test]
fn a_failed_deallocate_stops_early_but_outlasts_the_ranges_it_began() {
    scenario(async |lab| {
        let host = lab.connect(HOST).await;
        let ranges: Vec<_> = (0..256).map(|index| index << 20..(index + 1) << 20).collect();
        lab.device.stall();
        let fail = async {
            lab.settle().await;
            assert_eq!(lab.device.calls_under_way.get(), 16);
            lab.device.failure.set(Some(BlockError::NotServing));
            lab.device.release();
        };
        assert_eq!(status(join(host.deallocate(&ranges), fail).await.0), Status::ANA_INACCESSIBLE);
        assert_eq!((lab.device.calls_under_way.get(), lab.device.issuers.borrow().len()), (0, 16));
    });
}

#[test]
fn completions_report_the_queue_head_unless_flow_control_is_off() {
    scenario(async |lab| {
        let (_admin, controller) = Raw::admin(lab, VOLUME, HOST, 0).await;
        let mut io = Raw::io(lab, HOST, controller, 1, false).await;
        for consumed in 2..40 {
            assert_eq!(io.run(&read(0, 1)).await.queue_head, consumed % 32);
        }

        let mut io = Raw::greeted(lab, false).await;
        let connect = patched(raw::connect(2, 0), 46, &[4]);
        assert_eq!(io.run_with(&connect, &raw::connect_data(VOLUME, HOST, controller)).await.queue_head, 0xffff);
        io.submit(&read(0, 1)).await;
        assert_eq!(io.receive().await.unwrap()[..2], [7, 0xc]);
        assert_eq!(lab.runtime.timeout(Duration::from_secs(1), io.receive()).await, None);
    });
}
