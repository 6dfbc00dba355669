//! Typed handles, and the values that this process has decoded.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    fmt,
    io::Read,
    marker::PhantomData,
    path::PathBuf,
    str::FromStr,
    sync::{Arc, Mutex},
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use strew_protocol::lock;
use tokio::sync::OnceCell;

use crate::{
    Client, Error, blocking, catch_panic,
    raw::{Handle, Upload},
};

/// Starts a value. MessagePack follows, since it describes itself: a wrong type is an error and not wrong data.
const MAGIC: &[u8; 8] = b"strew:m1";
const CACHED_MAX: usize = 1024;

/// A value counts for as long as the node keeps the file that it came from.
type Slot = Arc<OnceCell<(Arc<dyn Any + Send + Sync>, PathBuf)>>;

#[derive(Default)]
pub struct Cache(Mutex<HashMap<(Handle, TypeId), Slot>>);

/// A handle to a read-only value, from [`Client::broadcast`].
///
/// It serialises, prints and parses as 55 ASCII characters, so it fits in any task, argument or variable. Dropping it
/// frees nothing: call [`destroy`](Self::destroy).
pub struct Broadcast<T> {
    handle: Handle,
    value: PhantomData<fn() -> T>,
}

impl Client {
    /// Stores the value on this node, which pins it, and returns its handle. Nothing is sent before a node uses it.
    ///
    /// Values are stored as MessagePack. As in JSON, `Some(None)` comes back as `None`.
    pub async fn broadcast<T: Serialize>(&self, value: &T) -> Result<Broadcast<T>, Error> {
        catch_panic(self.publish(value)).await
    }

    async fn publish<T: Serialize>(&self, value: &T) -> Result<Broadcast<T>, Error> {
        let mut bytes = MAGIC.to_vec();
        rmp_serde::encode::write_named(&mut bytes, value)
            .map_err(|error| Error::usage(format!("cannot encode the value: {error}")))?;
        let mut upload = Upload::begin(self, bytes.len() as u64).await?;
        upload
            .socket
            .send_raw(&bytes)
            .await
            .map_err(|error| self.node.explain(format!("lost this node's daemon: {error}")))?;
        Ok(Broadcast { handle: upload.finish().await?, value: PhantomData })
    }
}

impl Cache {
    fn slot(&self, key: (Handle, TypeId)) -> Slot {
        let mut slots = lock(&self.0);
        let is_stale =
            |slot: &Slot| slot.get().map_or(Arc::strong_count(slot) == 1, |(_, path)| !path.exists());
        if slots.get(&key).is_none_or(is_stale) {
            slots.retain(|_, slot| !is_stale(slot));
            let excess = (slots.len() + 1).saturating_sub(CACHED_MAX);
            slots.extract_if(|_, slot| slot.initialized()).take(excess).for_each(drop);
        }
        slots.entry(key).or_default().clone()
    }
}

impl<T> Broadcast<T> {
    /// The value. A node fetches it once, from the nodes that have it, and a client decodes it once, however many
    /// tasks ask. Other handles do not wait for this one.
    pub async fn value(&self, client: &Client) -> Result<Arc<T>, Error>
    where
        T: DeserializeOwned + Send + Sync + 'static,
    {
        let load = async || {
            let (mut file, path) = self.handle.open(client).await?;
            let decode = move || {
                let mut bytes = Vec::new();
                file.read_to_end(&mut bytes).map_err(Error::failed)?;
                let body = bytes
                    .strip_prefix(MAGIC)
                    .ok_or_else(|| Error::usage("the value was not made by this Rust library"))?;
                rmp_serde::from_slice::<T>(body).map_err(|error| {
                    Error::usage(format!("the value is not a {}: {error}", std::any::type_name::<T>()))
                })
            };
            Ok::<_, Error>((Arc::new(blocking(decode).await??) as Arc<dyn Any + Send + Sync>, path))
        };
        catch_panic(async {
            let slot = client.values.slot((self.handle, TypeId::of::<T>()));
            let (value, _) = slot.get_or_try_init(load).await?;
            Ok(value.clone().downcast().expect("the type is part of the slot's key"))
        })
        .await
    }

    /// Drops every copy but the publisher's. The handle stays usable. It takes the publishing node, or an admin key.
    pub async fn unpersist(&self, client: &Client) -> Result<(), Error> {
        catch_panic(self.handle.release(client, false)).await
    }

    /// Drops every copy, and is safe to repeat. It takes the publishing node, or an admin key.
    ///
    /// Afterwards [`value`](Self::value) fails with [`ErrorKind::Destroyed`](crate::ErrorKind::Destroyed). Values that it
    /// has returned stay valid, and other handles to an equal value still work.
    pub async fn destroy(&self, client: &Client) -> Result<(), Error> {
        catch_panic(self.handle.release(client, true)).await?;
        lock(&client.values.0).retain(|(handle, _), _| *handle != self.handle);
        Ok(())
    }
}

impl<T> Clone for Broadcast<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Broadcast<T> {}

impl<T> PartialEq for Broadcast<T> {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle
    }
}

impl<T> Eq for Broadcast<T> {}

impl<T> std::hash::Hash for Broadcast<T> {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.handle.hash(state);
    }
}

impl<T> fmt::Display for Broadcast<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}

impl<T> fmt::Debug for Broadcast<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Broadcast({})", self.handle.broadcast)
    }
}

impl<T> FromStr for Broadcast<T> {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(Self { handle: text.parse()?, value: PhantomData })
    }
}

impl<T> Serialize for Broadcast<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_string())
    }
}

impl<'de, T> Deserialize<'de> for Broadcast<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
