//! Files that are read whole: keys, settings and lists of names.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use crate::{Invalid, invalid};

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

/// Reads a file that a person has written: UTF-8, or whatever its byte-order mark says, with any kind of line end.
pub fn read_text(path: &Path, mebibytes_max: u64) -> Result<String, Invalid> {
    let shown = path.display();
    let bytes =
        read(path, mebibytes_max).map_err(|error| Invalid(format!("cannot read {shown}: {error}")))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        _ => invalid!("{shown} is not UTF-8 text"),
    }
}
