//! Files that are read whole: keys, settings and lists of names.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

/// Refuses a file of more than `mebibytes_max`, and reads no further than that. So a device, a pipe or
/// a model that was named by mistake costs little memory.
pub fn read(path: &Path, mebibytes_max: u64) -> io::Result<Vec<u8>> {
    let bytes_max = mebibytes_max << 20;
    let mut bytes = Vec::new();
    File::open(path)?.take(bytes_max + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > bytes_max {
        let why = format!("it is larger than the limit of {mebibytes_max} MiB; is it the right file?");
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    Ok(bytes)
}
