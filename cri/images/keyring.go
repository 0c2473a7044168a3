package images

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"path"
	"slices"
	"strings"
)

// A login is a user name and password for a registry.
type login struct {
	Username string `json:"username"`
	Password string `json:"password"`
}

// A keyring holds logins by the pattern of repositories that they are for.
type keyring map[string][]login

// add files a login under an address as people write it, such as "https://index.docker.io/v1/".
func (k keyring) add(address string, l login) {
	host, folder, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(address, "https://"), "http://"), "/")
	if strings.HasPrefix(folder, "v1/") || strings.HasPrefix(folder, "v2/") {
		folder = folder[len("v1/"):]
	}
	pattern := host
	if folder != "" {
		pattern += "/" + folder
	}
	k[pattern] = append(k[pattern], l)
}

// lookup returns the logins for a repository, the most specific first.
func (k keyring) lookup(repository string) []login {
	var found []login
	// In reverse order a path comes before its prefixes, and a name before a wildcard.
	for _, pattern := range slices.Backward(slices.Sorted(maps.Keys(k))) {
		if matches(pattern, repository) {
			found = append(found, k[pattern]...)
		}
	}
	if len(found) == 0 && strings.HasPrefix(repository, "docker.io/") {
		return k["index.docker.io"]
	}
	return found
}

// matches compares a repository with a pattern: the host label by label, with
// wildcards; the port exactly; and the path by prefix.
func matches(pattern, repository string) bool {
	wantLabels, wantPort, wantPath := splitRepository(pattern)
	labels, port, folder := splitRepository(repository)
	return port == wantPort && strings.HasPrefix(folder, wantPath) &&
		slices.EqualFunc(wantLabels, labels, func(glob, label string) bool {
			matched, err := path.Match(glob, label)
			return glob == label || matched && err == nil
		})
}

func splitRepository(repository string) (labels []string, port, folder string) {
	host, folder, _ := strings.Cut(repository, "/")
	if name, number, err := net.SplitHostPort(host); err == nil {
		host, port = name, number
	}
	return strings.Split(host, "."), port, folder
}

type dockerEntry struct {
	login
	// Auth is "username:password" in base64, and wins over the two.
	Auth string `json:"auth"`
}

// addDockerConfig adds the logins of a config.json, or of a .dockercfg, which is its "auths" alone.
func (k keyring) addDockerConfig(data []byte, legacy bool) error {
	var config struct {
		Auths map[string]dockerEntry `json:"auths"`
	}
	var err error
	if legacy {
		err = json.Unmarshal(data, &config.Auths)
	} else {
		err = json.Unmarshal(data, &config)
	}
	if err != nil {
		return err
	}
	for _, address := range slices.Sorted(maps.Keys(config.Auths)) {
		entry := config.Auths[address]
		if entry.Auth != "" {
			if entry.login, err = decodeAuth(entry.Auth); err != nil {
				return fmt.Errorf("registry %q: %w", address, err)
			}
		}
		k.add(address, entry.login)
	}
	return nil
}

func decodeAuth(auth string) (login, error) {
	text, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(auth), "="))
	username, password, ok := strings.Cut(string(text), ":")
	if err != nil || !ok {
		return login{}, errors.New(`"auth" is not username:password in base64`)
	}
	return login{username, password}, nil
}
