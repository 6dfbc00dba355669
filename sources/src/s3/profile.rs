//! One profile from `~/.aws/config` and `~/.aws/credentials`.

use std::{collections::BTreeMap, env, path::PathBuf};

use configparser::ini::Ini;
use strew_protocol::{Invalid, invalid, small_file};

use super::settings::Variables;

/// Room for the profiles of some 20,000 accounts.
const FILE_MEBIBYTES_MAX: u64 = 4;

#[derive(Default)]
pub struct Profile {
    pub name: String,
    /// Whether either file has a section for it.
    pub exists: bool,
    /// A setting that is indented under `s3 =` is named as in `s3.endpoint_url`.
    settings: BTreeMap<String, String>,
}

struct File {
    path: PathBuf,
    ini: Ini,
}

impl Profile {
    pub fn load(variables: &Variables) -> Result<Self, Invalid> {
        let name = variables.first(&["AWS_PROFILE", "AWS_DEFAULT_PROFILE"]).unwrap_or("default");
        let mut profile = Self { name: name.into(), ..Self::default() };
        if let Some(config) = File::load(variables.get("AWS_CONFIG_FILE"), "config")? {
            if name == "default" {
                profile.add(&config, None, name)?;
            }
            profile.add(&config, Some("profile"), name)?;
            if let Some(services) = profile.get("services").map(str::to_owned)
                && !profile.add(&config, Some("services"), &services)?
            {
                invalid!("{} has no [services {services}], which the profile names", config.path.display());
            }
        }
        if let Some(credentials) = File::load(variables.get("AWS_SHARED_CREDENTIALS_FILE"), "credentials")? {
            profile.add(&credentials, None, name)?;
        }
        Ok(profile)
    }

    /// An empty setting counts as unset.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.settings.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// How an error names a setting.
    pub fn describe(&self, key: &str) -> String {
        format!("{key} in the AWS profile {:?}", self.name)
    }

    /// Adds the settings of `[KIND NAME]`, or of `[NAME]`. Returns whether there is such a section.
    fn add(&mut self, file: &File, kind: Option<&str>, name: &str) -> Result<bool, Invalid> {
        let is_wanted = |title: &str| match kind {
            Some(kind) => shlex::split(title).is_some_and(|words| words == [kind, name]),
            None => title == name,
        };
        let Some((title, section)) = file.ini.get_map_ref().iter().find(|(title, _)| is_wanted(title)) else {
            return Ok(false);
        };
        // The line is not quoted, since it may hold a secret.
        let malformed =
            || Invalid(format!("{}: a line under [{title}] is not NAME = VALUE", file.path.display()));
        for (key, value) in section {
            let key = key.to_ascii_lowercase();
            let value = value.as_deref().ok_or_else(malformed)?;
            let Some(nested) = value.strip_prefix('\n') else {
                if value.contains('\n') {
                    invalid!("{}: the line after {key} under [{title}] is indented", file.path.display());
                }
                // In a command, quotes hold a word together.
                let value = if key == "credential_process" { value } else { unquote(value) };
                self.settings.insert(key, value.into());
                continue;
            };
            for line in nested.lines().filter(|line| !line.is_empty()) {
                let (inner, value) = line.split_once('=').ok_or_else(malformed)?;
                self.settings.insert(format!("{key}.{}", inner.trim()), unquote(value.trim()).into());
            }
        }
        self.exists = true;
        Ok(true)
    }
}

impl File {
    /// The `named` file, or else the `usual` one in `~/.aws`. Neither has to exist.
    fn load(named: Option<&str>, usual: &str) -> Result<Option<Self>, Invalid> {
        let named = named.map_or_else(|| format!("~/.aws/{usual}"), str::to_owned);
        let path = match named.strip_prefix("~/") {
            Some(rest) => env::home_dir().map(|home| home.join(rest)),
            None => Some(named.into()),
        };
        let Some(path) = path.filter(|path| path.exists()) else { return Ok(None) };
        let mut ini = Ini::new_cs();
        ini.set_multiline(true);
        // A secret or a command may hold `#` and `;`.
        ini.set_inline_comment_symbols(Some(&[]));
        ini.set_default_section("");
        match ini.read(small_file::read_text(&path, FILE_MEBIBYTES_MAX)?) {
            Ok(sections) if sections.contains_key("") => {
                invalid!("{} must start with a section, such as [default]", path.display())
            }
            Ok(_) => Ok(Some(Self { path, ini })),
            Err(why) => invalid!("{}, {why}", path.display()),
        }
    }
}

fn unquote(value: &str) -> &str {
    let inside = |quote: char| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or(inside('\'')).unwrap_or(value)
}
