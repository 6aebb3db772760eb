//! The size that a capacity range asks for.

use tonic::Status;
use varve_types::{BLOCK_BYTES, MAX_VOLUME_BYTES, size::human};

use crate::{required, v1};

const USUAL_BYTES: u64 = 1 << 30;

/// The range of an expansion, in which no size means the present one and not the usual one.
pub(crate) fn growth(request: &v1::ControllerExpandVolumeRequest) -> Result<v1::CapacityRange, Status> {
    required("volume_id", &request.volume_id)?;
    let range = request.capacity_range.ok_or_else(|| Status::invalid_argument("capacity_range is missing"))?;
    Ok(v1::CapacityRange { required_bytes: range.required_bytes.max(1), ..range })
}

/// The least size that is in the range, and no less than `least_bytes`.
pub(crate) fn size_for(range: v1::CapacityRange, least_bytes: u64, max_size_bytes: Option<u64>) -> Result<u64, Status> {
    let (Ok(wanted), Ok(limit)) = (u64::try_from(range.required_bytes), u64::try_from(range.limit_bytes)) else {
        return Err(Status::invalid_argument("capacity_range is negative"));
    };
    let limit = if limit == 0 { MAX_VOLUME_BYTES } else { limit.min(MAX_VOLUME_BYTES) };
    let wanted = if wanted == 0 { USUAL_BYTES.min(limit - limit % u64::from(BLOCK_BYTES)) } else { wanted };
    let bytes = wanted.max(least_bytes).next_multiple_of(BLOCK_BYTES.into());
    let too_large =
        |most, what| Status::out_of_range(format!("it takes {}, and {what} is {}", human(bytes), human(most)));
    match max_size_bytes {
        _ if bytes > limit => Err(too_large(limit, "the limit")),
        Some(most) if bytes > most => Err(too_large(most, "the class's max_size")),
        _ => Ok(bytes),
    }
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    #[test]
    fn a_size_is_whole_blocks_within_every_bound() {
        let size = |required_bytes, limit_bytes, least, most| {
            size_for(v1::CapacityRange { required_bytes, limit_bytes }, least, most).map_err(|status| status.code())
        };
        assert_eq!(size(0, 0, 1, None), Ok(USUAL_BYTES));
        assert_eq!(size(0, 10_000, 1, None), Ok(8192));
        assert_eq!(size(1_000_000_000, 0, 1, None), Ok(1_000_001_536));
        assert_eq!(size(1, 0, 300 << 20, None), Ok(300 << 20));
        assert_eq!(size(1, 1 << 20, 300 << 20, None), Err(Code::OutOfRange));
        assert_eq!(size(2 << 30, 0, 1, Some(1 << 30)), Err(Code::OutOfRange));
        assert_eq!(size(i64::MAX, 0, 1, None), Err(Code::OutOfRange));
        assert_eq!(size(-1, 0, 1, None), Err(Code::InvalidArgument));
    }
}
