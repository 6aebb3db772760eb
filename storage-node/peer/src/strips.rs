//! Reading whole strips of a shard, with what its device knows of them.

use std::{ops::Range, rc::Rc};

use bytes::Bytes;
use varve_device::{Request, Response, Seat, ShardId, StripCheck};
use varve_types::{DeviceId, StripSize};

use crate::{CallError, Peers};

pub struct Strips {
    /// No more than were asked for, and fewer where the shard ends.
    pub strips: Vec<(Bytes, StripCheck)>,
    /// `None` while the shard is open.
    pub sealed_rows: Option<u32>,
    /// Whether the device is serving volumes.
    pub busy: bool,
}

impl Peers {
    pub async fn read_strips(
        self: &Rc<Self>,
        (device, seat): (DeviceId, Seat),
        id: ShardId,
        strip: StripSize,
        rows: Range<u32>,
    ) -> Result<Strips, CallError> {
        let request = Request::ReadStrips { id, seat, first_row: rows.start, rows: rows.end - rows.start };
        let (mut reply, strip_bytes) = (self.call(device, request, Vec::new()).await?, strip.bytes() as usize);
        match reply.response {
            Response::Strips { checks, sealed_rows, busy }
                if checks.len() <= rows.len() && reply.payload.len() == checks.len() * strip_bytes =>
            {
                let strips = checks.into_iter().map(|check| (reply.payload.split_to(strip_bytes), check)).collect();
                Ok(Strips { strips, sealed_rows, busy })
            }
            _ => Err(CallError::unexpected()),
        }
    }
}
