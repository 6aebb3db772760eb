//! The host, where the target is slow, absent or unlike Varve's.

use futures_util::future::{join, join_all};
use varve_io::Stream;

use super::{
    raw::{Raw, patched, u32_at},
    *,
};
use crate::Violation;

#[test]
fn commands_beyond_the_depth_wait_their_turn() {
    for (wanted, granted) in [(1, 1), (200, 254), (10_000, 508)] {
        scenario(async |lab| {
            let host = lab.connect_to(VOLUME, &Options { depth: wanted, ..Options::new(HOST) }).await.unwrap();
            lab.device.stall();
            let observe = async {
                lab.settle().await;
                assert_eq!((host.depth(), lab.device.calls_under_way.get()), (granted, granted));
                lab.device.release();
            };
            let (reads, ()) = join(join_all((0..600).map(|_| host.read(0, 4096))), observe).await;
            assert!(reads.iter().all(Result::is_ok));
        });
    }
}

#[test]
fn an_abandoned_command_does_not_answer_a_later_one() {
    scenario(async |lab| {
        let host = lab.connect(HOST).await;
        host.write(4096, filled(1, 4096)).await.unwrap();
        lab.device.stall();
        assert!(lab.runtime.timeout(Duration::from_secs(1), host.read(0, 4096)).await.is_none());
        lab.device.release();
        assert_eq!(host.read(4096, 4096).await.unwrap(), filled(1, 4096));
    });
}

#[test]
fn a_silent_target_and_a_stuck_command_time_out() {
    scenario(async |lab| {
        let host = lab.connect(HOST).await;
        lab.device.stall();
        assert_eq!(host.read(0, 4096).await, Err(Error::TimedOut(Duration::from_secs(60))));
        let host = lab.connect(HOST).await;
        lab.sim.cut(HOST_IP, TARGET_IP);
        assert_eq!(host.flush().await, Err(Error::TimedOut(Duration::from_secs(15))));
    });
}

#[test]
fn misuse_is_an_error() {
    scenario(async |lab| {
        assert!(matches!(lab.connect_to(VOLUME, &Options::new("n".repeat(224))).await, Err(Error::BadNqn(_))));
        let host = lab.connect(HOST).await;
        for (offset, len) in [(1, 4096), (0, 100), (0, 0), (0, MIB + 4096)] {
            assert!(matches!(host.read(offset, len).await, Err(Error::BadRange { .. })));
        }
        assert!(matches!(host.write_zeroes(0, SIZE).await, Err(Error::BadRange { .. })));
    });
}

/// Connects through a relay that replaces each of the target's PDUs with what `rewrite` makes of it.
async fn connect_through(lab: &Lab, digests: bool, rewrite: fn(&Raw, Vec<u8>) -> Vec<u8>) -> Controller {
    let address = SocketAddr::new(TARGET_IP, 4421);
    let listener = lab.target_network.listen(address).unwrap();
    let (runtime, network) = (lab.runtime.clone(), lab.network.clone());
    let relay = async |from: Rc<dyn Stream>, to: Rc<dyn Stream>, rewrite: fn(&Raw, Vec<u8>) -> Vec<u8>| {
        let (mut from, to) = (Raw::over(from), Raw::over(to));
        while let Some(pdu) = from.receive().await {
            to.send(rewrite(&to, pdu.to_vec())).await;
        }
    };
    lab.runtime.spawn(async move {
        while let Ok(host) = listener.accept().await {
            let target = network.connect(PATH).await.unwrap();
            runtime.spawn(relay(host.clone(), target.clone(), |_, pdu| pdu));
            runtime.spawn(relay(target, host, rewrite));
        }
    });
    let options = Options { digests, ..Options::new(HOST) };
    Controller::connect(lab.runtime.clone(), &*lab.network, address, VOLUME, &options).await.unwrap()
}

/// Whether this is the data of a two-block read, a size that no admin command uses.
fn is_read_data(pdu: &[u8]) -> bool {
    pdu[0] == 7 && u32_at(pdu, 16) == 8192
}

#[test]
fn data_may_move_in_small_pieces() {
    scenario(async |lab| {
        let host = connect_through(lab, false, |raw, pdu| match pdu[0] {
            1 => patched(pdu, 12, &4096_u32.to_le_bytes()),
            7 if is_read_data(&pdu) => {
                let half = |flags, offset: u32| {
                    let body = [u32_at(&pdu, 8), offset, 4096, 0].map(u32::to_le_bytes).concat();
                    raw.pdu(7, flags, &body, &pdu[24 + offset as usize..][..4096])
                };
                [half(0, 0), half(0xc, 4096)].concat()
            }
            _ => pdu,
        })
        .await;
        let data: Bytes = (0..=250).cycle().take(64 << 10).collect();
        host.write(0, data.clone()).await.unwrap();
        assert_eq!(host.read(56 << 10, 8192).await.unwrap(), data[56 << 10..]);
    });
}

#[test]
fn a_read_never_returns_damaged_or_missing_data() {
    scenario(async |lab| {
        let host = connect_through(lab, true, |_, pdu| if is_read_data(&pdu) { patched(pdu, 99, &[1]) } else { pdu });
        let host = host.await;
        assert_eq!(host.read(0, 8192).await, Err(Error::DataDigest { command: "Read" }));
        assert_serves(&host).await;
    });
    scenario(async |lab| {
        let shorten = |raw: &Raw, pdu: Vec<u8>| match is_read_data(&pdu) {
            true => raw.pdu(7, 0xc, &[u32_at(&pdu, 8), 0, 4096, 0].map(u32::to_le_bytes).concat(), &[0; 4096]),
            false => pdu,
        };
        let host = connect_through(lab, false, shorten).await;
        assert_eq!(host.read(0, 8192).await, Err(Error::Protocol(Violation::Sequence)));
    });
}
