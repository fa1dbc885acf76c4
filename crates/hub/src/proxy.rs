//! Which proxy an address goes through, by curl's rules.
//!
//! ureq's own choice differs from curl's: it takes one proxy for all schemes, and its `NO_PROXY` knows neither
//! subdomains nor networks.

use std::net::IpAddr;

use anyhow::{Result, anyhow};
use ipnet::IpNet;
use url::Url;

pub struct Proxy {
    pub settings: ureq::Proxy,
    /// The environment variable that names it.
    pub variable: String,
}

/// The proxy for `url`, where `setting` reads the environment.
pub fn choose(url: &Url, setting: impl Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    // A web server hands a request's Proxy header to a CGI program as HTTP_PROXY.
    let is_trusted = |name: &String| name != "HTTP_PROXY" || setting("REQUEST_METHOD").is_none();
    let in_either_case = |name: &str| {
        let mut names = [name.to_owned(), name.to_uppercase()].into_iter().filter(is_trusted);
        names.find_map(|name| setting(&name).map(|value| (name, value)))
    };
    if in_either_case("no_proxy").is_some_and(|(_, hosts)| hosts.split([',', ' ']).any(|entry| covers(entry, url))) {
        return Ok(None);
    }
    let found = in_either_case(&format!("{}_proxy", url.scheme())).or_else(|| in_either_case("all_proxy"));
    let Some((variable, address)) = found else { return Ok(None) };
    // The address is not shown, since it may hold a password.
    let settings = ureq::Proxy::new(&address).map_err(|_| {
        anyhow!("{variable} is not the address of a proxy\n  write it as http://host:port or socks5h://host:port")
    })?;
    Ok(Some(Proxy { settings, variable }))
}

/// Whether one entry of `NO_PROXY` covers the host of `url`.
fn covers(entry: &str, url: &Url) -> bool {
    let entry = url.port_or_known_default().and_then(|port| entry.strip_suffix(&format!(":{port}"))).unwrap_or(entry);
    let address = |text: &str| text.trim_matches(['[', ']']).parse::<IpAddr>().ok();
    let host = url.host_str().unwrap_or_default().trim_end_matches('.');
    match address(host) {
        _ if entry == "*" => true,
        Some(host) => address(entry) == Some(host) || entry.parse::<IpNet>().is_ok_and(|net| net.contains(&host)),
        None => {
            let domain = entry.trim_start_matches('*').trim_matches('.').to_lowercase();
            !domain.is_empty() && host.strip_suffix(&domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Url, choose, covers};

    #[test]
    fn no_proxy_covers_subdomains_and_networks() {
        let cases = [
            ("*", "https://10.1.2.3", true),
            ("Hub.Example", "https://hub.example", true),
            ("hub.example", "https://cdn.HUB.example.", true),
            (".hub.example", "https://hub.example", true),
            ("*.hub.example", "https://cdn.hub.example", true),
            ("hub.example:443", "https://hub.example", true),
            ("10.0.0.0/8", "http://10.1.2.3:8080", true),
            ("::1", "http://[::1]:8080", true),
            ("fd00::/8", "http://[fd12::1]", true),
            ("hub.example", "https://github.example", false),
            ("cdn.hub.example", "https://hub.example", false),
            ("hub.example:80", "https://hub.example", false),
            ("10.0.0.0/16", "http://10.1.2.3", false),
            ("2.3", "http://10.1.2.3", false),
            ("", "https://hub.example", false),
        ];
        for (entry, url, expected) in cases {
            assert_eq!(covers(entry, &Url::parse(url).unwrap()), expected, "{entry} {url}");
        }
    }

    #[test]
    fn the_schemes_own_variable_wins_and_lower_case_comes_first() {
        let chosen = |url: &str, set: &[&str]| {
            let setting = |name: &str| set.contains(&name).then(|| "proxy.example:3128".to_owned());
            choose(&Url::parse(url).unwrap(), setting).unwrap().map(|proxy| proxy.variable).unwrap_or_default()
        };
        assert_eq!(chosen("https://hub.example", &["ALL_PROXY", "HTTPS_PROXY", "https_proxy"]), "https_proxy");
        assert_eq!(chosen("https://hub.example", &["all_proxy", "HTTPS_PROXY"]), "HTTPS_PROXY");
        assert_eq!(chosen("https://hub.example", &["ALL_PROXY", "http_proxy"]), "ALL_PROXY");
        assert_eq!(chosen("https://hub.example", &["http_proxy"]), "");
        assert_eq!(chosen("http://hub.example", &["HTTP_PROXY", "https_proxy"]), "HTTP_PROXY");
        assert_eq!(chosen("http://hub.example", &["HTTP_PROXY", "REQUEST_METHOD"]), "");
    }
}
