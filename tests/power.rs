//! Loss of power. A real peer's system calls are replayed on a model of a file system, which tells
//! what a crash after each of them could leave. A real peer then starts on each such image.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use crate::cluster::{Cluster, program, skip, snapshot};

const CALLS: &str = "openat,mkdir,mkdirat,write,pwrite64,ftruncate,fchmod,fsync,fdatasync,syncfs,\
    rename,renameat,renameat2,linkat,symlinkat,unlink,unlinkat,rmdir";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Inode {
    File(u32, Vec<u8>),
    Folder(u32, BTreeMap<String, usize>),
    Link(String),
}

/// Each inode as programs see it, and as the disk has it. The first is the node's folder.
struct Disk {
    root: PathBuf,
    inodes: Vec<[Inode; 2]>,
}

/// Each path, with its inode's number and state.
type Image = Vec<(PathBuf, usize, Inode)>;

impl Disk {
    fn find(&self, path: &Path) -> Option<usize> {
        path.strip_prefix(&self.root).ok()?.iter().try_fold(0, |number, name| match &self.inodes[number][0] {
            Inode::Folder(_, entries) => entries.get(name.to_str()?).copied(),
            _ => None,
        })
    }

    fn bind(&mut self, path: &Path, number: Option<usize>) -> Option<()> {
        let (folder, name) = (self.find(path.parent()?)?, path.file_name()?.to_str()?);
        let Inode::Folder(_, entries) = &mut self.inodes[folder][0] else { return None };
        entries.remove(name);
        entries.extend(number.map(|number| (name.into(), number)));
        Some(())
    }

    fn make(&mut self, path: &Path, inode: Inode) -> Option<()> {
        self.inodes.push([inode.clone(), inode]);
        self.bind(path, Some(self.inodes.len() - 1))
    }

    /// `None` means that the call is about something else.
    fn apply(&mut self, call: &str, args: &[&str]) -> Option<()> {
        let path = |index: usize| PathBuf::from(String::from_utf8_lossy(&unescape(args[index])).as_ref());
        let (at, base) = (|index: usize| path(index).join(path(index + 1)), self.root.parent()?.to_owned());
        let mode = |index: usize| u32::from_str_radix(args[index], 8).unwrap() & !0o022;
        match call {
            "openat"
                if args[2].contains("O_CREAT")
                    && (args[2].contains("O_TRUNC") || self.find(&at(0)).is_none()) =>
            {
                self.make(&at(0), Inode::File(mode(3), Vec::new()))
            }
            "openat" => None,
            "mkdir" => self.make(&base.join(path(0)), Inode::Folder(mode(1), BTreeMap::new())),
            "mkdirat" => self.make(&at(0), Inode::Folder(mode(2), BTreeMap::new())),
            "symlinkat" => self.make(&at(1), Inode::Link(path(0).display().to_string())),
            "linkat" => self.bind(&at(2), Some(self.find(&at(0))?)),
            "unlink" | "rmdir" => self.bind(&base.join(path(0)), None),
            "unlinkat" => self.bind(&at(0), None),
            "rename" | "renameat" | "renameat2" => {
                let [from, to] = if call == "rename" {
                    [0, 1].map(|index| base.join(path(index)))
                } else {
                    [0, 2].map(at)
                };
                self.bind(&to, Some(self.find(&from)?))?;
                self.bind(&from, None)
            }
            "syncfs" => {
                self.inodes.iter_mut().for_each(|[seen, durable]| durable.clone_from(seen));
                Some(())
            }
            _ => {
                let number = self.find(&path(0))?;
                match (call, &mut self.inodes[number]) {
                    ("fdatasync", [Inode::File(_, seen), Inode::File(_, durable)]) => {
                        durable.clone_from(seen)
                    }
                    ("fsync", [seen, durable]) => durable.clone_from(seen),
                    ("fchmod", [Inode::File(old, _) | Inode::Folder(old, _), _]) => *old = mode(1),
                    ("ftruncate", [Inode::File(_, bytes), _]) => bytes.resize(args[1].parse().unwrap(), 0),
                    ("write", [Inode::File(_, bytes), _]) => bytes.extend(unescape(args[1])),
                    ("pwrite64", [Inode::File(_, bytes), _]) => {
                        let (new, offset) = (unescape(args[1]), args[3].parse::<usize>().unwrap());
                        bytes.resize(bytes.len().max(offset + new.len()), 0);
                        bytes[offset..offset + new.len()].copy_from_slice(&new);
                    }
                    _ => panic!("the model lacks {call} {args:?}"),
                }
                Some(())
            }
        }
    }

    /// What was not synced is lost, but for the entries of the folders that `is_lucky` picks.
    fn crash(&self, is_lucky: impl Fn(&Path) -> bool) -> Image {
        let (mut image, mut work) = (Image::new(), vec![(PathBuf::new(), 0)]);
        while let Some((path, number)) = work.pop() {
            let [seen, durable] = &self.inodes[number];
            let inode = if matches!(seen, Inode::Folder(..)) && is_lucky(&path) { seen } else { durable };
            if let Inode::Folder(_, entries) = inode {
                work.extend(entries.iter().map(|(name, &number)| (path.join(name), number)));
            }
            image.push((path, number, inode.clone()));
        }
        image
    }
}

fn unescape(text: &str) -> Vec<u8> {
    text.split("\\x").skip(1).map(|digits| u8::from_str_radix(&digits[..2], 16).unwrap()).collect()
}

fn restore(image: &Image, root: &Path) {
    let mut made = BTreeMap::new();
    for (path, number, inode) in image {
        let path = root.join(path);
        match (made.insert(number, path.clone()), inode) {
            (Some(twin), _) => fs::hard_link(twin, &path),
            (_, Inode::File(_, bytes)) => fs::write(&path, bytes),
            (_, Inode::Folder(..)) => fs::create_dir(&path),
            (_, Inode::Link(target)) => symlink(target, &path),
        }
        .unwrap();
        if let Inode::File(mode, _) | Inode::Folder(mode, _) = inode {
            fs::set_permissions(path, fs::Permissions::from_mode(*mode)).unwrap();
        }
    }
}

#[test]
fn what_was_acknowledged_is_there_after_a_crash_at_any_step() {
    if program("strace").is_none() {
        return skip("strace");
    }
    let mut cluster = Cluster::new(0);
    fs::create_dir(cluster.path("n1")).unwrap();
    let strace = format!("strace -D -f --seccomp-bpf -y -xx -z -s 100000 -o trace -e trace={CALLS}");
    cluster.through(&strace, |cluster| cluster.start_peer("n1", ""));
    cluster.await_peers(1);
    for (name, size) in [("v1", 40_000), ("v2/a/small", 100), ("v2/large", 40_000), ("v3/b", 9), ("v4", 5)] {
        cluster.file(name, size);
    }
    symlink("large", cluster.path("v2/link")).unwrap();
    let versions = ["v1", "v2", "v3", "v4"].map(|source| {
        cluster.run(&format!("send {source} --dest llm/policy --to all")).ok();
        snapshot(&cluster.path(source))
    });
    cluster.stop("n1");
    cluster.stop("tracker");

    let root = cluster.path("n1").canonicalize().unwrap();
    let empty = Inode::Folder(0o755, BTreeMap::new());
    let mut disk = Disk { root: root.clone(), inodes: vec![[empty.clone(), empty]] };
    let (mut acknowledged, mut images) = (0, BTreeSet::new());
    for line in fs::read_to_string(cluster.path("trace")).unwrap().lines() {
        let Some(((call, args), _)) = line.split_once('(').zip(line.rsplit_once(')')) else { continue };
        let args: Vec<_> = args.rsplit_once(')').unwrap().0.split(", ").collect();
        let call = call.split_whitespace().last().unwrap();
        acknowledged += usize::from(
            call == "write" && String::from_utf8_lossy(&unescape(args[1])).contains("delivered version"),
        );
        disk.apply(call, &args);
        let fates: [fn(&Path) -> bool; 4] =
            [|_| false, |_| true, |path| path.ends_with(".strew"), |path| !path.starts_with("out/.strew")];
        images.extend(fates.map(|is_lucky| (acknowledged, disk.crash(is_lucky))));
    }
    assert!(acknowledged == 4 && images.len() > 40, "{acknowledged} {}", images.len());

    for (acknowledged, image) in images {
        strew_peer::delete(&root).unwrap();
        restore(&image, &root);
        cluster.start_peer("n1", "");
        cluster.daemon("n1").await_log("listening on");
        let dest = root.join("out/llm/policy");
        let found = dest.symlink_metadata().is_ok().then(|| snapshot(&dest));
        let version = found
            .as_ref()
            .map_or(0, |found| 1 + versions.iter().position(|v| v == found).expect("it is whole"));
        assert!(version >= acknowledged, "version {version} after {acknowledged} were acknowledged");
        if version > 0 {
            assert_eq!(
                cluster.run_on("n1", "get llm/policy copy --force --json").ok().json()["version"],
                version
            );
            strew_peer::delete(&cluster.path("copy")).unwrap();
        }
        cluster.kill("n1");
    }
}
