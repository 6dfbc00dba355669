//! Takes `hf://[KIND/]ORG/REPO[@REVISION][/PATH]` apart.

use strew_protocol::{Invalid, invalid, listing};

pub struct HubAddress<'a> {
    pub kind: &'a str,
    pub repository: Vec<&'a str>,
    /// The ways to read the rest as a revision and a path, the likeliest first. A branch may have slashes in its name.
    pub readings: Vec<(String, String)>,
}

impl<'a> HubAddress<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Invalid> {
        let text = text.trim_end_matches('/');
        let mut names = Vec::from_iter(text.split('/'));
        let has_kind =
            matches!(names[..], ["models" | "datasets" | "spaces", org, _, ..] if !org.contains('@'));
        let kind = if has_kind { names.remove(0) } else { "models" };
        let count = if names[0].contains('@') { 1 } else { names.len().min(2) };
        let mut rest = names.split_off(count);
        let splits = match names[count - 1].split_once('@') {
            Some((name, revision)) => {
                names[count - 1] = name;
                rest.insert(0, revision);
                let least = if matches!(rest[..], ["refs", _, _, ..]) { 3 } else { 1 };
                least..=rest.len()
            }
            None => {
                rest.insert(0, "main");
                1..=1
            }
        };
        if listing::check_path([&names[..], &rest].concat().join("/").as_bytes()).is_err() {
            invalid!("write hf://ORG/REPO[@REVISION][/PATH], or hf://datasets/ORG/REPO");
        }
        let revision = |count: usize| {
            percent_encoding::percent_decode_str(&rest[..count].join("/")).decode_utf8_lossy().into()
        };
        let readings = splits.map(|count| (revision(count), rest[count..].join("/"))).collect();
        Ok(Self { kind, repository: names, readings })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revision_may_have_slashes_and_a_path_an_at_sign() {
        let cases = [
            ("gpt2", "models gpt2 main:"),
            ("gpt2@v1/a", "models gpt2 v1:a v1/a:"),
            ("org/repo/onnx/a@2.bin", "models org/repo main:onnx/a@2.bin"),
            ("datasets/org/repo@refs/pr/1/data/", "datasets org/repo refs/pr/1:data refs/pr/1/data:"),
            ("org/repo@a%2Fb", "models org/repo a/b:"),
        ];
        for (text, expected) in cases {
            let HubAddress { kind, repository, readings } = HubAddress::parse(text).unwrap();
            let readings =
                Vec::from_iter(readings.iter().map(|(revision, path)| format!("{revision}:{path}")));
            assert_eq!(format!("{kind} {} {}", repository.join("/"), readings.join(" ")), expected);
        }
        for bad in ["", "org/repo@", "org//repo", "org/repo/../x", "@main"] {
            assert!(HubAddress::parse(bad).is_err(), "{bad}");
        }
    }
}
