//! `--chmod`: changes to permission bits, written as for chmod, with rsync's `D` and `F` for folders and files alone.

use std::str::FromStr;

use strew_protocol::Invalid;

const ALL: u32 = 0o777;
const EXECUTE: u32 = 0o111;

/// The default changes nothing.
#[derive(Debug, Clone, Default)]
pub struct Chmod(Vec<Change>);

#[derive(Debug, Clone)]
struct Change {
    /// `None` for both folders and files.
    is_for_folders: Option<bool>,
    whose: u32,
    operator: char,
    rights: Rights,
}

#[derive(Debug, Clone, Copy)]
enum Rights {
    /// With `searches`, also the right to execute, for a folder and for what anyone may execute.
    Bits { bits: u32, searches: bool },
    /// Those of the class whose bits start at this one.
    CopyOf(u32),
}

impl Chmod {
    pub fn apply(&self, mut mode: u32, is_folder: bool) -> u32 {
        for change in
            self.0.iter().filter(|change| change.is_for_folders.is_none_or(|only| only == is_folder))
        {
            let bits = match change.rights {
                Rights::Bits { bits, searches: true } if is_folder || mode & EXECUTE != 0 => bits | EXECUTE,
                Rights::Bits { bits, .. } => bits,
                Rights::CopyOf(low_bit) => (mode >> low_bit & 0o7) * EXECUTE,
            };
            mode = match change.operator {
                '+' => mode | bits & change.whose,
                '-' => mode & !(bits & change.whose),
                _ => mode & !change.whose | bits & change.whose,
            };
        }
        mode
    }
}

impl FromStr for Chmod {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let clauses: Option<Vec<_>> = text.split(',').map(parse_clause).collect();
        let hint = "write it as in a+rX, go-w or D755,F644; setuid, setgid and sticky bits are never sent";
        clauses.map(|clauses| Self(clauses.concat())).ok_or_else(|| Invalid(hint.into()))
    }
}

/// A clause that names nobody is for all, since the sender's umask says nothing about the nodes.
fn parse_clause(clause: &str) -> Option<Vec<Change>> {
    let (is_for_folders, clause) = match clause.strip_prefix(['D', 'F']) {
        Some(rest) => (Some(clause.starts_with('D')), rest),
        None => (None, clause),
    };
    if clause.starts_with(|first: char| first.is_ascii_digit()) {
        let bits = u32::from_str_radix(clause, 8).ok().filter(|&bits| bits <= ALL)?;
        let rights = Rights::Bits { bits, searches: false };
        return Some(vec![Change { is_for_folders, whose: ALL, operator: '=', rights }]);
    }
    let mut parts = clause.split(['+', '-', '=']);
    let mut whose = 0;
    for class in parts.next()?.chars() {
        whose |= if class == 'a' { ALL } else { 0o7 << low_bit(class)? };
    }
    let whose = if whose == 0 { ALL } else { whose };
    let operators = clause.chars().filter(|sign| matches!(sign, '+' | '-' | '='));
    let change =
        |(operator, rights)| Some(Change { is_for_folders, whose, operator, rights: parse_rights(rights)? });
    operators.zip(parts).map(change).collect::<Option<Vec<_>>>().filter(|changes| !changes.is_empty())
}

fn parse_rights(text: &str) -> Option<Rights> {
    if let Some(low_bit) = text.parse().ok().and_then(low_bit) {
        return Some(Rights::CopyOf(low_bit));
    }
    let mut bits = 0;
    for right in text.chars().filter(|&right| right != 'X') {
        bits |= EXECUTE << "xwr".find(right)?;
    }
    Some(Rights::Bits { bits, searches: text.contains('X') })
}

fn low_bit(class: char) -> Option<u32> {
    "ogu".find(class).map(|position| 3 * position as u32)
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt, process::Command};

    use super::*;

    #[test]
    fn modes_change_as_chmod_changes_them() {
        let folder = tempfile::tempdir().unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        for text in ["a+rX", "a-w", "go=", "u=rw,g=u,o=g-w", "640", "0755", "ug+x-r", "a-x,a+X", "o=X"] {
            for (path, mode) in [(folder.path(), 0o700), (file.path(), 0o600), (file.path(), 0o741)] {
                fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
                assert!(Command::new("chmod").arg(text).arg(path).status().unwrap().success());
                let expected = path.metadata().unwrap().permissions().mode() & ALL;
                assert_eq!(
                    text.parse::<Chmod>().unwrap().apply(mode, path.is_dir()),
                    expected,
                    "{text} {mode:o}"
                );
            }
        }
        let by_kind: Chmod = "D750,F-w".parse().unwrap();
        assert_eq!([by_kind.apply(0o777, true), by_kind.apply(0o666, false)], [0o750, 0o444]);
        for bad in ["", "a", "u+s", "+t", "4755", "888", "a+r,", "z+r", "a+ug", "é+r"] {
            assert!(bad.parse::<Chmod>().is_err(), "{bad}");
        }
    }
}
