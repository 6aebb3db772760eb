//! Sizes as people write them. Every suffix is binary, as in nvme-cli and LVM.

const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// Reads `10G`, `10Gi`, `10GiB`, `10 GB`, `1.5T`, `512m` or plain bytes. Part of a byte counts as a whole one.
pub fn parse(text: &str) -> Result<u64, String> {
    let syntax = || "write a size such as 10G, 1.5TiB, 512m or a number of bytes".to_owned();
    let text = text.trim().to_ascii_lowercase();
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let suffix = suffix.trim_start();
    let power = match suffix.strip_suffix('b').unwrap_or(suffix).as_bytes() {
        [] => 0,
        [letter] | [letter, b'i'] => 1 + b"kmgtpe".iter().position(|unit| unit == letter).ok_or_else(syntax)?,
        _ => return Err(syntax()),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.is_empty() && fraction.is_empty() || fraction.contains('.') {
        return Err(syntax());
    }
    if power == 0 && number.contains('.') {
        return Err("a size with a fraction needs a unit, as in 1.5G".into());
    }
    let bytes = || {
        let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(1 << (10 * power))?;
        u64::try_from(scaled.div_ceil(10u128.checked_pow(fraction.len().try_into().ok()?)?)).ok()
    };
    bytes().ok_or_else(|| "the size is too large, or has too many digits".into())
}

/// For people: `1.5 GiB`, to two decimals at most.
pub fn human(bytes: u64) -> String {
    let power = bytes.checked_ilog2().unwrap_or(0) as usize / 10;
    let number = format!("{:.2}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches('0').trim_end_matches('.'), UNITS[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_write_them() {
        for text in ["10G", "10g", "10Gi", "10GiB", "10GB", " 10 gib ", "10240m", "10737418240", "10737418240B", "10.G"]
        {
            assert_eq!(parse(text), Ok(10 << 30), "{text}");
        }
        for (text, bytes) in [("1.5T", 3 << 39), (".5k", 512), ("0.1k", 103), ("0", 0), ("15E", 15 << 60)] {
            assert_eq!(parse(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn doubtful_sizes_are_refused() {
        let digits = "9".repeat(50);
        for text in ["", "G", ".", "-1G", "1,5G", "1.2.3G", "1.5", "1e3", "10X", "10iB", "10GG", "16E", "1€", &digits]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_print_short() {
        let printed = [0, 1000, 1024, 100 << 20, 3 << 29, u64::MAX].map(human);
        assert_eq!(printed, ["0 B", "1000 B", "1 KiB", "100 MiB", "1.5 GiB", "16 EiB"]);
    }
}
