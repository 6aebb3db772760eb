//! What can go wrong between a cluster and its S3 server. Each connection carries one request.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    Throttle,
    /// No answer, until the client hangs up.
    Silence,
    Deny,
    /// The server carries it out, and half of its answer arrives.
    Cut,
    FlipBit,
    /// The listing has one entry to a page. That voids its signature, so the bucket has to let anyone list it.
    ShortPages,
}

/// It sees the request line.
type Rule = Box<dyn FnMut(&str) -> Option<Fault> + Send>;

struct State {
    rule: Rule,
    /// Each request line, and what was done to it.
    seen: Vec<(String, Option<Fault>)>,
}

pub(super) struct Proxy {
    pub(super) port: u16,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    pub(super) fn start(server_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { rule: Box::new(|_| None), seen: Vec::new() }));
        let proxy = Self { port: listener.local_addr().unwrap().port(), state: state.clone() };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || relay(client, server_port, &state));
            }
        });
        proxy
    }

    /// The counts begin again.
    pub(super) fn follow(&self, rule: impl FnMut(&str) -> Option<Fault> + Send + 'static) {
        *self.state.lock().unwrap() = State { rule: Box::new(rule), seen: Vec::new() };
    }

    pub(super) fn count(&self, is_counted: impl Fn(&str, Option<Fault>) -> bool) -> usize {
        self.state.lock().unwrap().seen.iter().filter(|(line, fault)| is_counted(line, *fault)).count()
    }
}

fn refusal(status: &str, code: &str, message: &str) -> Vec<u8> {
    let body = format!("<Error><Code>{code}</Code><Message>{message}</Message></Error>");
    format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into()
}

fn relay(mut client: TcpStream, server_port: u16, state: &Mutex<State>) -> io::Result<()> {
    let mut reader = BufReader::new(client.try_clone()?);
    let mut head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let (mut body, Some(line)) = (vec![0; length.unwrap_or(0)], head.first()) else { return Ok(()) };
    reader.read_exact(&mut body)?;
    let fault = {
        let mut state = state.lock().unwrap();
        let fault = (state.rule)(line);
        state.seen.push((line.clone(), fault));
        fault
    };
    match fault {
        Some(Fault::Throttle) => return client.write_all(&refusal("503 Slow Down", "SlowDown", "Reduce your rate.")),
        Some(Fault::Deny) => return client.write_all(&refusal("403 Forbidden", "AccessDenied", "Access Denied.")),
        Some(Fault::Silence) => return io::copy(&mut reader, &mut io::sink()).map(drop),
        Some(Fault::ShortPages) => {
            head[0] = head[0].replacen('?', "?max-keys=1&", 1);
            head.retain(|line| !line.starts_with("authorization") && !line.starts_with("x-amz-"));
        }
        _ => {}
    }
    let (mut server, mut answer) = (TcpStream::connect(("127.0.0.1", server_port))?, Vec::new());
    server.write_all(&[head.join("\r\n").as_bytes(), b"\r\nconnection: close\r\n\r\n", &body].concat())?;
    server.read_to_end(&mut answer)?;
    match fault {
        Some(Fault::Cut) => answer.truncate(answer.len() / 2),
        Some(Fault::FlipBit) => answer.iter_mut().rev().take(1).for_each(|byte| *byte ^= 1),
        _ => {}
    }
    client.write_all(&answer)
}
