//! A log as plain text, byte for byte.

use futures_util::{Stream, stream};
use strew_deploy::messages::LOG_BYTES_MAX;
use strew_ui::{Problem, Request};

use super::{PAGE_BYTES, number, source::Source};

pub const OUT_OF_REACH: &str = "The log is on a worker that is out of reach.";
const PART_BYTES: u64 = LOG_BYTES_MAX as u64;

/// All that the log has now, with a line in the place of whatever is missing. With `offset` or `length`, it is only
/// what is left of that part.
pub async fn open(
    source: Source,
    request: Request,
) -> Result<impl Stream<Item = Result<Vec<u8>, Problem>>, Problem> {
    let offset = number(&request, "offset")?;
    let length = number(&request, "length")?;
    let is_whole = offset.is_none() && length.is_none();
    let length = length.unwrap_or(PAGE_BYTES as u64).max(1);
    // This also fails before the response has begun, if the worker is out of reach.
    let last = source.read(None, 1).await?.ok_or_else(|| Problem::unavailable(OUT_OF_REACH))?;
    let wanted = if is_whole {
        0..last.total
    } else {
        let start = offset.unwrap_or(last.total.saturating_sub(length)).max(last.first_kept);
        start..start.saturating_add(length).min(last.total)
    };
    let parts = stream::try_unfold((source, wanted), move |(source, wanted)| async move {
        if wanted.is_empty() {
            return Ok(None);
        }
        let length = (wanted.end - wanted.start).min(PART_BYTES) as usize;
        let slice = source.read(Some(wanted.start), length).await?.filter(|slice| slice.total >= wanted.end);
        let slice = slice.ok_or_else(|| Problem::unavailable(OUT_OF_REACH))?;
        let missing = slice.start.min(wanted.end).saturating_sub(wanted.start);
        let (part, len) = match missing {
            0 if slice.bytes.is_empty() => return Err(Problem::unavailable(OUT_OF_REACH)),
            0 => {
                let len = slice.bytes.len() as u64;
                (slice.bytes, len)
            }
            _ if is_whole => (gap_line(missing, wanted.start).into_bytes(), missing),
            _ => (Vec::new(), missing),
        };
        Ok(Some((part, (source, wanted.start + len..wanted.end))))
    });
    Ok(parts)
}

fn gap_line(bytes: u64, offset: u64) -> String {
    let line_break = if offset > 0 { "\n" } else { "" };
    format!("{line_break}[strew: {bytes} bytes are missing here: rolled away, or refused by the disk]\n")
}
