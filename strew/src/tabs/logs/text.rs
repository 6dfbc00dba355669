//! A log's bytes as a terminal would have shown them.

use std::ops::Range;

/// A longer line is cut between two characters.
const LINE_BYTES_MAX: usize = 4096;

/// The part of a slice that has no half character, and no half line at an end that `is_cut`.
pub fn whole_part(bytes: &[u8], is_start_cut: bool, is_end_cut: bool) -> Range<usize> {
    let is_break = |byte: &u8| b"\n\r".contains(byte);
    let is_inside_char = |byte: &&u8| **byte & 0xc0 == 0x80;
    let start = match bytes.iter().take(LINE_BYTES_MAX).position(is_break) {
        Some(position) if is_start_cut && position + 1 < bytes.len() => position + 1,
        _ => bytes.iter().take(3).take_while(is_inside_char).count(),
    };
    let rest = &bytes[start..];
    let cut_bytes = match rest.iter().rev().take(LINE_BYTES_MAX).position(is_break) {
        Some(count) if is_end_cut => count,
        _ => rest.utf8_chunks().last().map_or(0, |last| last.invalid().len()),
    };
    start..bytes.len() - cut_bytes
}

/// Colours and other escape codes go, and of a line that was redrawn, as by a progress bar, the last state stays.
pub fn readable(bytes: &[u8]) -> String {
    let line = |line: &str| {
        let mut states = line.rsplit('\r').map(|state| anstream::adapter::strip_str(state).to_string());
        states.find(|state| !state.is_empty()).unwrap_or_default()
    };
    Vec::from_iter(String::from_utf8_lossy(bytes).split('\n').map(line)).join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_is_cut_between_lines_or_else_between_characters() {
        let lines = "один\nдва\nтри".as_bytes();
        let shown = |bytes: &[u8], is_start_cut, is_end_cut| {
            readable(&bytes[whole_part(bytes, is_start_cut, is_end_cut)])
        };
        assert_eq!(shown(&lines[1..lines.len() - 1], true, true), "два\n");
        assert_eq!(shown(&lines[1..lines.len() - 1], false, false), "дин\nдва\nтр");
        assert_eq!(shown(&"日本語です".as_bytes()[1..14], true, true), "本語で");
        assert_eq!(shown(&[], true, true), "");
    }

    #[test]
    fn escape_codes_leave_only_their_text() {
        let log = "\x1b[1;31mошибка\x1b[0m\t中\r\n 1%\r\x1b[K 99%\r\x1b[K\n\x1b]0;never ended\nnext\n";
        assert_eq!(readable(log.as_bytes()), "ошибка\t中\n 99%\n\nnext\n");
    }
}
