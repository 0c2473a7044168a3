package images

import (
	_ "crypto/sha256" // A digest parses only if its hash is linked in.
	_ "crypto/sha512"
	"fmt"
	"slices"
	"strings"

	"github.com/distribution/reference"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
)

type name struct {
	// tagged is as the pod wrote it, plus the default tag: "nginx:latest".
	tagged string
	// repository is what credentials are matched against: "docker.io/library/nginx".
	repository string
	// canonical is fully qualified: "docker.io/library/nginx:latest".
	canonical string
	// version is "@" and the digest, or if there is none ":" and the tag.
	version string
}

func parseName(image string) (name, error) {
	named, err := reference.ParseNormalizedNamed(image)
	if err != nil {
		return name{}, fmt.Errorf("couldn't parse image name %q: %w", image, err)
	}
	if reference.IsNameOnly(named) {
		image += ":latest"
	}
	n := name{tagged: image, repository: named.Name(), canonical: reference.TagNameOnly(named).String()}
	n.version = n.canonical[max(len(n.repository), strings.IndexByte(n.canonical, '@')):]
	return n, nil
}

// spellings returns the ways in which a pod can write a repository. Only Docker Hub's have more than one.
func spellings(repository string) []string {
	all := []string{repository}
	if path, onHub := strings.CutPrefix(repository, "docker.io/"); onHub {
		for _, path := range slices.Compact([]string{path, strings.TrimPrefix(path, "library/")}) {
			for _, registry := range []string{"", "docker.io/", "index.docker.io/"} {
				// Without its registry, a path that begins like a host's name would be another repository.
				if n, err := parseName(registry + path); err == nil && n.repository == repository && registry+path != repository {
					all = append(all, registry+path)
				}
			}
		}
	}
	return all
}

func (n name) hasDigest() bool { return strings.HasPrefix(n.version, "@") }

// isID reports whether the name is "sha256:" and an ID, which parses as a repository and a tag.
func (n name) isID() bool { return strings.HasPrefix(n.tagged, "sha256:") }

func (n name) sameAs(other name) bool {
	return n.repository == other.repository && n.version == other.version
}

// mayExpandTo reports whether n is a short name that could stand for other's repository outside Docker Hub.
// CRI-O searches a list of registries for short names.
func (n name) mayExpandTo(other name) bool {
	short, _, _ := strings.Cut(strings.TrimSuffix(n.tagged, n.version), ":")
	return n.repository != other.repository && !strings.HasPrefix(n.tagged, n.repository) && strings.HasSuffix(other.repository, "/"+short)
}

// mayResolveTo reports whether the runtime could resolve n to a name that it lists.
func (n name) mayResolveTo(listed name) bool {
	return n.sameAs(listed) || n.mayExpandTo(listed) && n.version == listed.version
}

// mayAddName reports whether a pull of n could add a listed name to an image. A pull by tag adds the
// repository's digest too.
func (n name) mayAddName(listed name) bool {
	return n.mayResolveTo(listed) || listed.hasDigest() && (n.repository == listed.repository || n.mayExpandTo(listed))
}

// mayHavePulled reports whether an image could be the result of a pull of n. The runtime may list an image
// before it has a tag, or any name.
func (n name) mayHavePulled(image *rt.Image) bool {
	names := namesOf(image)
	tagged := slices.ContainsFunc(names, func(listed name) bool { return !listed.hasDigest() })
	return len(names) == 0 || slices.ContainsFunc(names, n.mayResolveTo) || !tagged && slices.ContainsFunc(names, n.mayAddName)
}

func namesOf(image *rt.Image) (names []name) {
	for _, text := range slices.Concat(image.GetRepoTags(), image.GetRepoDigests()) {
		if n, err := parseName(text); err == nil {
			names = append(names, n)
		}
	}
	return names
}

// imageRefs returns a container's references to its image. Runtimes differ in which is the ID and which a digest.
func imageRefs(c *rt.Container) []string {
	return []string{c.GetImageId(), c.GetImageRef(), c.GetImage().GetImage()}
}
