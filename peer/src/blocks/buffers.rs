//! Block buffers that are used again, since fresh memory costs a page fault for every 4 KiB.

use std::sync::{Arc, Mutex};

use bytes::Bytes;

use strew_protocol::lock;

/// Buffers start on a page. Just past one, where malloc puts them, the kernel's copies are several
/// times slower on some AMD CPUs.
const PAGE_BYTES: usize = 4096;

/// Never holds more buffers than were once in use together.
#[derive(Clone)]
pub struct Pool {
    free: Arc<Mutex<Vec<Box<[u8]>>>>,
    block_bytes: usize,
}

pub struct Buffer {
    bytes: Box<[u8]>,
    pool: Pool,
}

impl Pool {
    pub fn new(block_bytes: usize) -> Self {
        Self { free: Arc::default(), block_bytes }
    }

    /// A whole block's worth, with whatever it held before.
    pub fn take(&self) -> Buffer {
        let used = lock(&self.free).pop();
        Buffer {
            bytes: used.unwrap_or_else(|| vec![0; self.block_bytes + PAGE_BYTES].into()),
            pool: self.clone(),
        }
    }
}

impl Buffer {
    fn range(&self) -> std::ops::Range<usize> {
        let start = self.bytes.as_ptr().addr().wrapping_neg() % PAGE_BYTES;
        start..start + self.pool.block_bytes
    }

    pub fn freeze(self, len: usize) -> Bytes {
        Bytes::from_owner(self).slice(..len)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[self.range()]
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        let range = self.range();
        &mut self.bytes[range]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        lock(&self.pool.free).push(std::mem::take(&mut self.bytes));
    }
}
