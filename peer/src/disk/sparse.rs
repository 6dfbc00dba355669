//! Writes that leave holes where a file has pages of zeros.

use std::io;

use super::OpenFile;

const PAGE_BYTES: usize = 4096;

pub fn has_zero_page(bytes: &[u8]) -> bool {
    bytes.chunks_exact(PAGE_BYTES).any(is_zeros)
}

/// `offset` is where a page starts, and the rest of the last page belongs to no other write.
pub fn write(file: &dyn OpenFile, bytes: &[u8], offset: u64) -> io::Result<()> {
    let end = offset + bytes.len() as u64;
    let mut size = file.stat(b"")?.size;
    // Setting the size instead could cut off what another thread has just written.
    if size < end && bytes.chunks(PAGE_BYTES).next_back().is_some_and(is_zeros) {
        file.write_all_at(&[0], end - 1)?;
        size = end;
    }
    // A part that has been taken over may have other bytes here.
    if size > offset && file.punch_hole(offset..end.next_multiple_of(PAGE_BYTES as u64)).is_err() {
        return file.write_all_at(bytes, offset);
    }
    let mut start = 0;
    while start < bytes.len() {
        let data_pages = bytes[start..].chunks(PAGE_BYTES).take_while(|page| !is_zeros(page)).count();
        let data = &bytes[start..bytes.len().min(start + data_pages * PAGE_BYTES)];
        file.write_all_at(data, offset + start as u64)?;
        start += data.len() + PAGE_BYTES;
    }
    Ok(())
}

fn is_zeros(page: &[u8]) -> bool {
    page[0] == 0 && *page == [0; PAGE_BYTES][..page.len()]
}
