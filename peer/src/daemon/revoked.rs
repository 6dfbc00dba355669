//! Remembers revoked keys, so that a stolen one stays useless against a peer that starts while the tracker is down.

use std::{io, path::Path};

use strew_protocol::{data_folder, frame, keys::KeyId};
use strew_transport::endpoint::Endpoint;
use tracing::warn;

/// Loads the keys that were revoked, and returns the task that saves new ones.
pub fn remember(endpoint: &Endpoint, data_dir: &Path) -> impl Future<Output = ()> + use<> {
    let path = data_dir.join("peer.revoked");
    let known: io::Result<Vec<KeyId>> = match std::fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        read => read.and_then(|bytes| frame::decode(&bytes).map_err(io::Error::other)),
    };
    match known {
        Ok(known) => endpoint.revoke(known),
        Err(error) => {
            warn!("cannot read {}: {error}; the tracker will name the revoked keys again", path.display())
        }
    }
    let mut revoked = endpoint.revoked();
    async move {
        while revoked.changed().await.is_ok() {
            let path = path.clone();
            let bytes = frame::encode(&*revoked.borrow_and_update());
            if let Ok(Err(error)) =
                tokio::task::spawn_blocking(move || data_folder::replace_file(&path, &bytes)).await
            {
                warn!("cannot save the revoked keys: {error}");
            }
        }
    }
}
