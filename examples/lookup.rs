//! Publishes a table, and looks things up in it from any node.
//!
//! ```sh
//! handle=$(cargo run --example lookup -- publish one=1 two=2)
//! cargo run --example lookup -- "$handle" two
//! ```

use std::collections::BTreeMap;

use strew::{Broadcast, Client, Config};

type Table = BTreeMap<String, String>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let (first, cluster) = (args.next().unwrap_or_default(), Client::connect(Config::from_env()?).await?);
    if first == "publish" {
        let table: Table = args
            .filter_map(|pair| pair.split_once('=').map(|(key, value)| (key.into(), value.into())))
            .collect();
        println!("{}", cluster.broadcast(&table).await?);
    } else {
        let table = first.parse::<Broadcast<Table>>()?.value(&cluster).await?;
        args.for_each(|key| println!("{}", table.get(&key).map_or("?", String::as_str)));
    }
    Ok(())
}
