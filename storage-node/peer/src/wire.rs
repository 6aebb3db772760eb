//! Requests and replies as link messages: the head is postcard, and the payload passes untouched.

use bytes::Bytes;
use serde::Serialize;
use varve_device::{DeviceError, Reply, Request, Response};
use varve_link::Message;
use varve_types::DeviceId;

use crate::CallError;

fn encode(value: &impl Serialize) -> Bytes {
    postcard::to_extend(value, Vec::with_capacity(96)).expect("these types always serialize").into()
}

pub(crate) fn encode_request(device: DeviceId, request: &Request, payload: Vec<Bytes>) -> Message {
    Message { head: encode(&(device, request)), payload }
}

pub(crate) fn decode_request(head: &[u8]) -> Result<(DeviceId, Request), DeviceError> {
    postcard::from_bytes(head).map_err(|error| DeviceError::Invalid(error.to_string()))
}

pub(crate) fn encode_reply(reply: Result<Reply, DeviceError>) -> Message {
    let head = encode(&reply.as_ref().map(|reply| &reply.response));
    Message { head, payload: reply.into_iter().map(|reply| reply.payload).filter(|part| !part.is_empty()).collect() }
}

pub(crate) fn decode_reply(mut message: Message) -> Result<Reply, CallError> {
    let response: Result<Response, DeviceError> = postcard::from_bytes(&message.head)
        .map_err(|error| CallError::Unreachable(format!("its answer is malformed: {error}")))?;
    Ok(Reply { response: response?, payload: message.payload.pop().unwrap_or_default() })
}
