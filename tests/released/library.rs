//! Makes one call of the released Rust library, and prints the result. library.py takes the same arguments.

use anyhow::{Result, bail};
use strew::{Broadcast, Client, Config, ErrorKind};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let client = Client::connect(Config::from_env()?).await?;
    let args = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(args.iter().map(String::as_str))[..] {
        ["send", source, dest] => println!("{}", client.send(source, dest, "all").await?.version),
        ["read", dest, name] => {
            let fetched = client.get(dest).await?;
            println!("{}", std::fs::read_to_string(fetched.path().join(name))?);
        }
        ["publish", text] => {
            println!("{}", client.broadcast(&text.to_owned()).await?);
            // Without a daemon, this process serves the value until its input ends.
            tokio::task::spawn_blocking(|| std::io::read_to_string(std::io::stdin())).await??;
        }
        ["value", handle] => match handle.parse::<Broadcast<String>>()?.value(&client).await {
            Err(error) if error.kind() == ErrorKind::Destroyed => println!("destroyed"),
            value => println!("{}", value?),
        },
        ["unpersist", handle] => handle.parse::<Broadcast<String>>()?.unpersist(&client).await?,
        ["destroy", handle] => handle.parse::<Broadcast<String>>()?.destroy(&client).await?,
        _ => bail!("unknown call: {args:?}"),
    }
    Ok(())
}
