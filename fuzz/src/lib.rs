//! What must hold for any input. The seeded tests and `cargo fuzz` share these checks.
//! Each panics at a fault, and returns whether the input was accepted.

use std::{
    fmt::{Debug, Display},
    path::Component,
    str::FromStr,
    task::{Context, Poll, Waker},
};

use serde::{Serialize, de::DeserializeOwned};
use strew_deploy::messages::{Answer, ToMaster, ToWorker};
use strew_mirror::{
    messages::{self as mirror, Numbered},
    name::{self as mirror_name, Request},
};
use strew_peer::{
    blocks::encoding::{
        self,
        difference::Difference,
        outline::{Outline, Window},
    },
    ingest::{Chmod, Pattern},
    local::{Ask, Chunk, Reply},
};
use strew_protocol::{
    control::{Order, Report, Welcome},
    dest::Dest,
    frame,
    hash::Id,
    keys::KeyId,
    link::{LeecherFrame, Open, SourceFrame},
    manifest::{Kind, Manifest, Piece},
    name::{self, Name},
    selector::Selector,
    signing::Signer,
    spec::Spec,
};
use strew_transport::{frames::FrameReader, keys::Key, session::Trackers};

/// As one message, and as a stream of frames.
pub fn wire(bytes: &[u8]) -> bool {
    let checks = [
        decodes::<Report>,
        decodes::<Order>,
        decodes::<Welcome>,
        decodes::<Open>,
        decodes::<SourceFrame>,
        decodes::<LeecherFrame>,
        decodes::<ToMaster>,
        decodes::<ToWorker>,
        decodes::<Answer>,
        decodes::<Ask>,
        decodes::<Reply>,
        decodes::<Chunk>,
        decodes::<Numbered<mirror::Question>>,
        decodes::<Numbered<mirror::Reply>>,
    ];
    let stream = [&frame::greeting(), bytes].concat();
    for stream in [bytes, &stream] {
        let (mut reader, mut context) =
            (FrameReader::new(stream, 1 << 16), Context::from_waker(Waker::noop()));
        while let Poll::Ready(Ok(_)) = Box::pin(reader.next::<Report>()).as_mut().poll(&mut context) {}
    }
    checks.map(|check| check(bytes)).contains(&true)
}

fn decodes<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> bool {
    let Ok(again) = frame::decode::<T>(bytes).map(|value| frame::encode(&value)) else { return false };
    assert_eq!(frame::decode::<T>(&again).map(|value| frame::encode(&value)), Ok(again));
    true
}

/// The pages come from an origin, which can sign whatever it likes.
pub fn manifest(bytes: &[u8]) -> bool {
    type Pages = Vec<(Vec<Piece>, Option<(u64, Kind)>)>;
    static SIGNER: std::sync::LazyLock<Signer> = std::sync::LazyLock::new(|| Signer::from_seed(&[1; 32]));
    let Ok((spec, pages)) = frame::decode::<(Spec, Pages)>(bytes) else { return false };
    let (mut signed, mut copy) = (Manifest::new(spec.clone()), Manifest::new(spec));
    for (index, (pieces, end)) in (0..).zip(pages) {
        if signed.sign(pieces, end, &SIGNER).is_err() {
            break;
        }
        copy.restore(signed.page(index).expect("it was just signed"))
            .expect("a peer takes what an origin makes");
    }
    for entry in signed.packs().flat_map(|entries| entries.iter()) {
        assert!(entry.path().components().all(|name| matches!(name, Component::Normal(_))));
    }
    let mut size = 0;
    for expected in (0..signed.blocks()).filter_map(|block| signed.expected(block)) {
        assert!(expected.len <= signed.spec().plan.block_size.bytes());
        size += expected.len as u64;
        if expected.len < 1 << 16 {
            expected.first_wrong(&vec![0; expected.len]);
        }
    }
    copy.seal().inspect(|seal| assert_eq!(seal.size, size)).is_some()
}

/// A block's size in two bytes, and then what a source says is that block.
pub fn encoding(bytes: &[u8]) -> bool {
    let Some((&len, encoded)) = bytes.split_first_chunk() else { return false };
    let mut block = vec![0; u16::from_le_bytes(len).into()];
    let is_outline = Outline::parse(encoded, block.len()).is_some_and(|mut outline| {
        let window = Window { start: -1, bytes: block.clone() };
        outline.find_in_place(&window);
        outline.find_moved(&window);
        let (matches, missing) = outline.split();
        let lens =
            matches.iter().map(|found| found.range.len()).chain(missing.iter().map(|range| range.len()));
        assert_eq!(lens.sum::<usize>(), block.len());
        true
    });
    let is_difference =
        Difference::parse(encoded).and_then(|difference| difference.apply(&mut block)).is_some();
    encoding::decompress(encoded, &mut block).is_some() || is_difference || is_outline
}

/// What users type reads back from how it is printed.
pub fn text(bytes: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(bytes);
    if let Ok(mut names) = name::expand(text) {
        let folded = name::fold(&names);
        names.retain(|name| !name.as_str().contains(['"', '\'']) && name.as_str() != "all");
        assert!(
            folded
                .parse()
                .map_or(true, |again: Selector| names.iter().all(|name| again.names.contains(name)))
        );
    }
    let checks = [parses::<Name>, parses::<Dest>, parses::<Id>, parses::<KeyId>];
    let is_trackers =
        text.parse::<Trackers>().inspect(|all| assert!(all.to_string().parse::<Trackers>().is_ok())).is_ok();
    let others = [
        is_trackers,
        text.parse::<Chmod>().is_ok(),
        text.parse::<Pattern>().is_ok(),
        Selector::from_lines(text).is_ok(),
        Key::parse(bytes).is_some(),
        mirror_path(text),
    ];
    checks.map(|check| check(text)).contains(&true) || others.contains(&true)
}

/// No path on the mirror leads out of its place at the upstream.
fn mirror_path(text: &str) -> bool {
    let stays_inside = |prefix: &str| {
        let request = Request { target: format!("{prefix}{text}"), ..Request::default() };
        let Ok(name) = mirror_name::Name::parse(&request) else { return false };
        let path = name.at_upstream().0.join("/");
        assert!(path.split('/').all(|part| !matches!(part, "" | "." | "..")), "{path}");
        true
    };
    ["/hf/o/n/resolve/", "/hf/api/models/", "/v2/r/"].map(stays_inside).contains(&true)
}

fn parses<T: FromStr + Display + PartialEq + Debug>(text: &str) -> bool {
    text.parse::<T>()
        .inspect(|value| assert_eq!(value.to_string().parse().ok().as_ref(), Some(value)))
        .is_ok()
}
