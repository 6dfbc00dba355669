//! Takes in values from this node's programs. Each is signed with a key that is then thrown away.

use std::{collections::HashMap, io, sync::Arc};

use bytes::Bytes;
use strew_protocol::{
    manifest::Kind,
    signing::{self, Signer},
    spec::{BroadcastId, Plan, Spec, Strategy},
};
use tokio::{runtime, sync::mpsc, task::JoinSet};

use crate::{
    content::{Content, Notice},
    ingest::{Cutter, Pager},
    links::{on_disk, write_back_if_due},
    node::ClientId,
};

/// Programs of other users map it. Only those who are told its name can find it.
const KIND: Kind = Kind::File { mode: 0o444 };

#[derive(Default)]
pub struct Values {
    /// Those that wait for the node to make their part.
    expected: HashMap<ClientId, (Signer, mpsc::Receiver<Bytes>)>,
    /// Dropping one stops it.
    running: HashMap<BroadcastId, JoinSet<()>>,
}

impl Values {
    /// `blocks` must be cut as [`Plan::new`] cuts this size.
    pub fn expect(&mut self, client: ClientId, size: u64, blocks: mpsc::Receiver<Bytes>) -> Spec {
        let signer = Signer::from_seed(&signing::random());
        let broadcast = BroadcastId(u64::from_le_bytes(signing::random()));
        let spec = Spec { broadcast, origin: signer.public(), plan: Plan::new(Strategy::Swarm, Some(size)) };
        self.expected.insert(client, (signer, blocks));
        spec
    }

    /// The program's socket then reads what is left of the value, and drops it.
    pub fn forget(&mut self, client: ClientId) {
        self.expected.remove(&client);
    }

    pub fn take_in(
        &mut self,
        client: ClientId,
        content: Arc<Content>,
        disk: runtime::Handle,
        notify: Box<dyn Fn(Notice) + Send>,
    ) {
        let (signer, blocks) =
            self.expected.remove(&client).expect("the node gives up a value whose program has left");
        self.running.entry(content.spec.broadcast).or_default().spawn(async move {
            let written = write_blocks(&content, &signer, blocks, &disk).await;
            notify(match written {
                Ok(()) => content.completion(0.0),
                Err(error) => Notice::WriteFailed(error.to_string()),
            });
        });
    }

    pub fn stop(&mut self, broadcast: BroadcastId) {
        self.running.remove(&broadcast);
    }
}

async fn write_blocks(
    content: &Arc<Content>,
    signer: &Signer,
    mut blocks: mpsc::Receiver<Bytes>,
    disk: &runtime::Handle,
) -> io::Result<()> {
    let mut cutter = Cutter::new(&content.spec.plan);
    let mut pager = Pager::new(KIND);
    while !cutter.is_done() {
        let cut = cutter.cut(None);
        let bytes = if cut.len == 0 {
            Bytes::new()
        } else {
            blocks.recv().await.ok_or(io::ErrorKind::UnexpectedEof)?
        };
        let writer = content.clone();
        pager.add(on_disk(disk, move || writer.write_own(cut, &bytes)).await?);
        write_back_if_due(disk, content);
        while pager.sign_page(&mut content.manifest(), signer, false).map_err(io::Error::other)? {}
    }
    Ok(())
}
