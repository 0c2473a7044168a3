package registry

import (
	"context"
	"log/slog"
	"net/http"
	"os"
	"regexp"
	"strings"
)

// The credentials that open private repositories.
const (
	User     = "lab"
	Password = "lab-password"
)

// private reports whether a repository asks for credentials. Upstream's suite expects it of the last two.
func private(repository string) bool {
	owner, _, _ := strings.Cut(repository, "/")
	return owner == "private" || owner == "authenticated-image-pulling" || owner == "k8s-authenticated-test"
}

// Handler serves the pull half of the OCI distribution API from stores, of which the first wins.
func Handler(stores ...string) http.Handler {
	route := regexp.MustCompile(`^/v2/(.+)/(manifests|blobs)/([^/]+)$`)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		slog.Info("registry request", "method", r.Method, "path", r.URL.Path, "from", r.RemoteAddr)
		if r.Method != http.MethodGet && r.Method != http.MethodHead {
			refuse(w, http.StatusMethodNotAllowed, "UNSUPPORTED")
			return
		}
		match := route.FindStringSubmatch(r.URL.Path)
		if match == nil {
			if r.URL.Path != "/v2/" {
				refuse(w, http.StatusNotFound, "NAME_UNKNOWN")
			} else {
				challenge(w) // CRI-O learns only here that it may send credentials
			}
			return
		}
		repository, kind, reference := match[1], match[2], match[3]
		if user, password, _ := r.BasicAuth(); private(repository) && (user != User || password != Password) {
			challenge(w)
			return
		}
		contentType, missing := "application/octet-stream", "BLOB_UNKNOWN"
		if kind == "manifests" {
			contentType, missing = manifestType, "MANIFEST_UNKNOWN"
		}
		for _, store := range stores {
			if digest, found := Store(store).find(repository, reference); found {
				w.Header().Set("Content-Type", contentType)
				w.Header().Set("Docker-Content-Digest", digest)
				if kind == "blobs" && strings.HasPrefix(repository, "stalled/") {
					w = &stalling{w, r.Context(), stallAfter}
				}
				http.ServeFile(w, r, Store(store).blobFile(digest))
				return
			}
		}
		refuse(w, http.StatusNotFound, missing)
	})
}

// stallAfter is how much of a blob the repositories under "stalled/" send, before they stop sending.
const stallAfter = 3 << 20

type stalling struct {
	http.ResponseWriter
	ctx  context.Context
	left int
}

func (s *stalling) Write(data []byte) (int, error) {
	if s.left -= len(data); s.left < 0 {
		<-s.ctx.Done()
		return 0, s.ctx.Err()
	}
	return s.ResponseWriter.Write(data)
}

func (s Store) find(repository, reference string) (digest string, found bool) {
	if strings.HasPrefix(reference, "sha256:") {
		_, err := os.Stat(s.blobFile(reference))
		return reference, err == nil
	}
	digest, err := s.resolve(repository + ":" + reference)
	return digest, err == nil
}

func challenge(w http.ResponseWriter) {
	w.Header().Set("WWW-Authenticate", `Basic realm="lab"`)
	refuse(w, http.StatusUnauthorized, "UNAUTHORIZED")
}

func refuse(w http.ResponseWriter, status int, code string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_, _ = w.Write([]byte(`{"errors":[{"code":"` + code + `"}]}`))
}
