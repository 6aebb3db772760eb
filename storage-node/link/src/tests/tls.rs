//! TLS under a link, seen through a relay that records what passes.

use bytes::BytesMut;
use varve_io::Stream;

use super::*;

const RELAY: SocketAddr = SocketAddr::new(SERVER.ip(), 7001);
const SECRET: &[u8] = b"a secret of sixteen bytes or more";

fn with_tls(identity: Identity, is_on: bool) -> Identity {
    Identity { needs_tls: Rc::new(Cell::new(is_on)), ..identity }
}

async fn pass_on(from: Rc<dyn Stream>, to: Rc<dyn Stream>, seen: Rc<RefCell<Vec<u8>>>) {
    while let Ok(bytes) = from.read(BytesMut::with_capacity(1 << 16)).await {
        seen.borrow_mut().extend(&bytes);
        _ = to.write_all(vec![bytes.freeze()]).await;
    }
    to.shutdown();
}

/// Echoes a small and a large message, and says whether the relay could read them.
fn echo(client: Identity, server_needs_tls: bool) -> Result<bool, LinkError> {
    let (sim, seen) = (Sim::new(1), Rc::new(RefCell::new(Vec::new())));
    let (caller, server) = (sim.start_process(CLIENT), sim.start_process(SERVER.ip()));
    let (runtime, network, recorded) = (server.runtime(), server.network(), seen.clone());
    let handler: Handler = Rc::new(|message| Box::pin(async { message }));
    let identity = with_tls(identity(2), server_needs_tls);
    runtime.spawn(Server::new(runtime.clone(), identity.clone(), handler).serve(network.listen(SERVER).unwrap()));
    let relay = network.listen(RELAY).unwrap();
    server.runtime().spawn(async move {
        let (near, far) = (relay.accept().await.unwrap(), network.connect(SERVER).await.unwrap());
        runtime.spawn(pass_on(near.clone(), far.clone(), recorded.clone()));
        pass_on(far, near, recorded).await;
    });
    let link = Link::new(caller.runtime(), caller.network(), client, identity.node, RELAY, None);
    for message in [1, 40_000].map(|copies| numbered(1, &SECRET.repeat(copies).into())) {
        assert_eq!(sim.block_on(link.call(message.clone()))?, message);
    }
    Ok(seen.borrow().windows(SECRET.len()).any(|window| window == SECRET))
}

#[test]
fn tls_hides_what_passes_and_admits_only_the_clusters_key() {
    assert_eq!(echo(identity(1), false), Ok(true));
    assert_eq!(echo(with_tls(identity(1), true), false), Ok(false));
    assert_eq!(echo(with_tls(identity(1), true), true), Ok(false));
    assert!(matches!(echo(identity(1), true), Err(LinkError::Disconnected(_))));
    assert_eq!(echo(with_tls(Identity { key: PeerKey([8; 32]), ..identity(1) }, true), true), Err(LinkError::WrongKey));
}
