use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    future::pending,
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    rc::Rc,
    time::Duration,
};

use bytes::{Bytes, BytesMut};
use futures_util::future::{join, join_all};
use varve_io::{AlignedBuf, Inbox, Stream, Time, yield_now};

use crate::{Clock, Process, Sim, SimDisk};

const SECOND: Duration = Duration::from_secs(1);

fn ip(host: u8) -> IpAddr {
    IpAddr::from([192, 0, 2, host])
}

fn filled(byte: u8, len: usize) -> Bytes {
    AlignedBuf::padded(&vec![byte; len])
}

/// The processes at hosts 1 and 2, each with its end of a connection.
fn connected(sim: &Sim) -> [(Process, Rc<dyn Stream>); 2] {
    let (client, server) = (sim.start_process(ip(1)), sim.start_process(ip(2)));
    let listener = server.network().listen(SocketAddr::new(ip(2), 0)).unwrap();
    let (near, far) = sim.block_on(join(client.network().connect(listener.local_address()), listener.accept()));
    [(client, near.unwrap()), (server, far.unwrap())]
}

/// Streams data onto a disk until a crash, and gives the time and size of each read, and the disk's contents.
fn history(seed: u64) -> (Vec<(Time, usize)>, Vec<u8>) {
    let sim = Sim::new(seed);
    let [(client, near), (server, far)] = connected(&sim);
    let (medium, trace) = (SimDisk::new(1 << 20), Rc::new(RefCell::new(Vec::new())));
    client.runtime().spawn(async move { while near.write_all(vec![filled(1, 50_000)]).await.is_ok() {} });
    let (runtime, disk, log) = (server.runtime(), server.open(&medium), trace.clone());
    server.runtime().spawn(async move {
        while let Ok(data) = far.read(BytesMut::with_capacity(20_000)).await {
            log.borrow_mut().push((runtime.now(), data.len()));
            let random = runtime.random();
            drop(disk.write_durable(random % 256 * 4096, filled(random.to_be_bytes()[0], 4096)));
        }
    });
    sim.block_on(sim.runtime().sleep(Duration::from_millis(30)));
    server.crash();
    (trace.take(), medium.peek(0, 1 << 20))
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..5 {
        let first = history(seed);
        assert!(first.0.len() > 10);
        assert!(first == history(seed));
        assert!(first != history(seed + 1));
    }
}

#[test]
fn tasks_run_in_wake_order_and_time_jumps() {
    let sim = Sim::new(0);
    let (runtime, order) = (sim.runtime(), Rc::new(RefCell::new(Vec::new())));
    let start = runtime.now();
    for (name, seconds) in [('a', 2), ('b', 1), ('c', 1), ('d', 0)] {
        let (sleep, order) = (runtime.sleep(SECOND * seconds), order.clone());
        runtime.spawn(async move {
            sleep.await;
            order.borrow_mut().push(name);
        });
    }
    sim.block_on(runtime.sleep(SECOND * 3600));
    assert_eq!(*order.borrow(), ['d', 'b', 'c', 'a']);
    assert_eq!(runtime.now() - start, SECOND * 3600);
}

#[test]
fn a_task_that_keeps_yielding_does_not_stop_the_clock() {
    let sim = Sim::new(0);
    let spin = async {
        loop {
            yield_now().await;
        }
    };
    assert!(sim.block_on(sim.runtime().timeout(Duration::from_millis(1), spin)).is_none());
}

#[test]
#[should_panic(expected = "seed 7: deadlock")]
fn a_deadlock_names_the_seed() {
    Sim::new(7).block_on(pending::<()>());
}

#[test]
#[should_panic(expected = "seed 7: not done after")]
fn endless_waiting_names_the_seed() {
    let sim = Sim::new(7);
    sim.block_on(async {
        loop {
            sim.runtime().sleep(SECOND).await;
        }
    });
}

#[test]
fn a_huge_disk_reads_back_and_completes_out_of_order() {
    let sim = Sim::new(1);
    let medium = SimDisk::new(1 << 50);
    let disk = sim.start_process(ip(1)).open(&medium);
    let order = RefCell::new(Vec::new());
    sim.block_on(join_all((1..=20).map(async |index: u8| {
        disk.write_durable(u64::from(index) << 44, filled(index, 8192)).await.unwrap();
        order.borrow_mut().push(index);
    })));
    assert!(!order.borrow().is_sorted());
    assert_eq!(medium.written_bytes(), 20 * 8192);
    medium.poke((3 << 44) + 4095, &[9, 9]);
    let data = sim.block_on(disk.read(3 << 44, 12288)).unwrap();
    assert_eq!((&data[4094..4098], &data[8191..8193]), (&[3, 9, 9, 3][..], &[3, 0][..]));

    medium.set_failing(true);
    assert_eq!(sim.block_on(disk.read(0, 4096)).err().unwrap().raw_os_error(), Some(libc::EIO));
    assert!(sim.block_on(disk.write_durable(0, filled(1, 4096))).is_err());
    assert_eq!(medium.peek(0, 1), [0]);
}

#[test]
#[should_panic(expected = "not whole sectors")]
fn unaligned_io_is_a_bug() {
    drop(Sim::new(0).start_process(ip(1)).open(&SimDisk::new(1 << 20)).read(512, 4096));
}

#[test]
fn a_crash_tears_only_the_writes_in_flight() {
    let mut outcomes = BTreeSet::new();
    for seed in 0..100 {
        let sim = Sim::new(seed);
        let (process, medium) = (sim.start_process(ip(1)), SimDisk::new(1 << 20));
        let disk = process.open(&medium);
        sim.block_on(disk.write_durable(0, filled(1, 16384))).unwrap();
        let in_flight = disk.write_durable(4096, filled(2, 8192));
        process.crash();
        let after = medium.peek(0, 16384);
        assert!(sim.block_on(in_flight).is_err());
        assert!(sim.block_on(disk.write_durable(0, filled(3, 16384))).is_err());
        assert_eq!(medium.peek(0, 16384), after);
        assert!(after[..4096].iter().chain(&after[12288..]).all(|byte| *byte == 1));
        let kind = |piece: &[u8]| [("old", 1), ("new", 2)].into_iter().find(|(_, byte)| piece == [*byte; 512]);
        let kinds = after[4096..12288].chunks(512).map(|piece| kind(piece).map_or("garbage", |(name, _)| name));
        outcomes.insert(kinds.collect::<BTreeSet<_>>());
    }
    for expected in [&["old"][..], &["new"], &["old", "new"], &["old", "new", "garbage"]] {
        assert!(outcomes.contains(&expected.iter().copied().collect()), "never saw {expected:?}");
    }
}

#[test]
fn a_process_can_crash_itself_and_start_again_at_its_address() {
    let sim = Sim::new(2);
    let [(client, near), (server, far)] = connected(&sim);
    let address = SocketAddr::new(ip(2), 7000);
    let old_listener = server.network().listen(address).unwrap();
    let steps = Rc::new(Cell::new(0));
    let (victim, counter) = (server.clone(), steps.clone());
    server.runtime().spawn(async move {
        let _far = far;
        victim.crash();
        victim.runtime().spawn(async { panic!("spawned on a crashed process") });
        counter.set(1);
        yield_now().await;
        counter.set(2);
    });
    assert_eq!(sim.block_on(near.read(BytesMut::with_capacity(1))).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_eq!((steps.get(), Rc::strong_count(&steps)), (1, 1));
    assert_eq!(sim.block_on(client.network().connect(address)).err().unwrap().kind(), ErrorKind::ConnectionRefused);

    let _listener = sim.start_process(ip(2)).network().listen(address).unwrap();
    drop(old_listener);
    assert!(sim.block_on(client.network().connect(address)).is_ok());
}

#[test]
fn a_stream_is_bounded_and_delivers_everything_before_its_end() {
    for seed in 0..10 {
        let sim = Sim::new(seed);
        let [(_, near), (_, far)] = connected(&sim);
        let mut data = vec![0; 5 << 20];
        sim.runtime().fill_secret(&mut data);
        let mut write = near.write_all(data.chunks(70_001).map(Bytes::copy_from_slice).collect());
        assert!(sim.block_on(sim.runtime().timeout(SECOND, &mut write)).is_none());
        let mut inbox = Inbox::new(far);
        let write_and_close = async {
            write.await.unwrap();
            near.shutdown();
        };
        assert!(sim.block_on(join(write_and_close, inbox.take(data.len()))).1.unwrap() == data);
        assert_eq!(sim.block_on(inbox.take(1)).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }
}

#[test]
fn a_cut_delays_bytes_and_connects_until_it_heals() {
    let sim = Sim::new(3);
    let [(client, near), (server, far)] = connected(&sim);
    let listener = server.network().listen(SocketAddr::new(ip(2), 0)).unwrap();
    let runtime = sim.runtime();
    sim.block_on(async {
        sim.cut(ip(2), ip(1));
        near.write_all(vec![Bytes::from_static(b"late")]).await.unwrap();
        let mut inbox = Inbox::new(far);
        let (mut read, mut connect) = (Box::pin(inbox.take(4)), client.network().connect(listener.local_address()));
        assert!(runtime.timeout(SECOND, &mut read).await.is_none());
        assert!(runtime.timeout(SECOND, &mut connect).await.is_none());
        sim.heal(ip(1), ip(2));
        assert_eq!(read.await.unwrap(), "late");
        assert!(connect.await.is_ok());
    });
}

#[test]
fn dropping_the_simulation_frees_everything() {
    let sim = Sim::new(4);
    let scheduler = Rc::downgrade(&sim.world.scheduler);
    let [(client, near), (server, far)] = connected(&sim);
    let listener = server.network().listen(SocketAddr::new(ip(2), 0)).unwrap();
    let unaccepted = sim.block_on(client.network().connect(listener.local_address()));
    sim.cut(ip(1), ip(2));
    client.runtime().spawn(async move { while near.write_all(vec![filled(1, 4096)]).await.is_ok() {} });
    let disk = server.open(&SimDisk::new(4096));
    server.runtime().spawn(async move {
        let _held = (far, listener, unaccepted);
        while disk.write_durable(0, filled(1, 4096)).await.is_ok() {}
    });
    sim.block_on(sim.runtime().sleep(Duration::from_millis(20)));
    drop((sim, client, server));
    assert_eq!(scheduler.strong_count(), 0);
}

#[test]
fn a_one_way_cut_and_a_delay_touch_only_their_direction() {
    let sim = Sim::new(5);
    let [(_, near), (_, far)] = connected(&sim);
    let runtime = sim.runtime();
    let transit = async |from: &Rc<dyn Stream>, to: &Rc<dyn Stream>| {
        let sent = runtime.now();
        from.write_all(vec![Bytes::from_static(b"x")]).await.unwrap();
        runtime.timeout(SECOND * 2, to.read(BytesMut::with_capacity(1))).await.map(|_| runtime.now() - sent)
    };
    sim.block_on(async {
        sim.set_delay(ip(1), ip(2), SECOND);
        let (mut there, mut back) = (Duration::ZERO, Duration::ZERO);
        for _ in 0..20 {
            there += transit(&near, &far).await.unwrap();
            back += transit(&far, &near).await.unwrap();
        }
        assert!(there > SECOND * 5 && back < SECOND / 5, "{there:?} there, {back:?} back");

        sim.cut_one_way(ip(2), ip(1));
        assert!(transit(&near, &far).await.is_some());
        assert!(transit(&far, &near).await.is_none());
    });
}

#[test]
fn a_paused_process_runs_nothing_while_its_clock_and_its_writes_go_on() {
    let sim = Sim::new(6);
    let (process, medium) = (sim.start_process(ip(1)), SimDisk::new(4096));
    let (runtime, woke) = (process.runtime(), Rc::new(Cell::new(None)));
    let (start, write, slot) = (runtime.now(), process.open(&medium).write_durable(0, filled(1, 4096)), woke.clone());
    process.runtime().spawn(async move {
        write.await.unwrap();
        slot.set(Some(runtime.now() - start));
    });
    process.pause();
    sim.block_on(sim.runtime().sleep(SECOND * 30));
    assert_eq!((woke.get(), medium.peek(0, 1)[0]), (None, 1));
    process.resume();
    sim.block_on(sim.runtime().sleep(SECOND));
    assert_eq!(woke.get(), Some(SECOND * 30));
}

#[test]
fn a_process_sleeps_by_its_own_clock() {
    for (micros_per_second, true_millis) in [(1_100_000, 10_000), (880_000, 12_500)] {
        let sim = Sim::new(0);
        let own = sim.start_process_with_clock(ip(1), Clock { start: SECOND * 77, micros_per_second }).runtime();
        let (own_start, true_start) = (own.now(), sim.runtime().now());
        sim.block_on(own.sleep(SECOND * 11));
        assert_eq!(own.now() - own_start, SECOND * 11);
        assert_eq!(sim.runtime().now() - true_start, Duration::from_millis(true_millis));
        assert!(own_start > Time(SECOND * 77));
        assert!(sim.block_on(own.timeout(SECOND, own.sleep(Duration::MAX))).is_none());
    }
}

#[test]
fn damage_is_silent_but_for_unreadable_sectors() {
    let sim = Sim::new(7);
    let medium = SimDisk::new(4 * 4096);
    let disk = sim.start_process(ip(1)).open(&medium);
    let write = |offset, byte| sim.block_on(disk.write_durable(offset, filled(byte, 4096))).unwrap();
    let read = |offset, len| sim.block_on(disk.read(offset, len)).map(|data| data.to_vec());

    write(0, 1);
    medium.rot(100);
    assert_eq!(read(0, 4096).unwrap().iter().map(|byte| (byte ^ 1).count_ones()).sum::<u32>(), 1);

    medium.misdirect_next_write(Some(1 << 20));
    write(4096, 2);
    write(8192, 3);
    assert_eq!(medium.occupied_sectors(), [0, 8192, 12288]);
    assert_eq!(medium.peek(12288, 1), [2]);

    medium.make_unreadable(8192);
    assert!(read(4096, 8192).is_err() && read(0, 8192).is_ok());
    write(8192, 4);
    assert_eq!(read(8192, 4096).unwrap(), [4; 4096]);

    medium.wipe();
    assert_eq!(read(0, 16384).unwrap(), [0; 16384]);
}

#[test]
fn a_hung_disk_completes_nothing_until_it_recovers() {
    let sim = Sim::new(8);
    let medium = SimDisk::new(4096);
    let disk = sim.start_process(ip(1)).open(&medium);
    medium.set_hung(true);
    let mut write = disk.write_durable(0, filled(1, 4096));
    assert!(sim.block_on(sim.runtime().timeout(SECOND * 60, &mut write)).is_none());
    assert_eq!(medium.peek(0, 1), [0]);
    medium.set_hung(false);
    sim.block_on(write).unwrap();
    assert_eq!(medium.peek(0, 1), [1]);
}
