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

// A name is an image reference in the forms that different parties want.
type name struct {
	// tagged is as the pod wrote it, plus the default tag: "nginx:latest".
	tagged string
	// repository is what credentials are matched against: "docker.io/library/nginx".
	repository string
	// canonical is the same for every spelling: "docker.io/library/nginx:latest".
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

func (n name) digested() bool { return strings.HasPrefix(n.version, "@") }

// isID reports whether the name is "sha256:" and an ID, which parses as a repository and a tag.
func (n name) isID() bool { return strings.HasPrefix(n.tagged, "sha256:") }

func (n name) sameAs(other name) bool {
	return n.repository == other.repository && n.version == other.version
}

// mayMean reports whether a name with no registry could stand for the repository of
// another, outside Docker Hub. CRI-O looks for such names in a list of registries.
func (n name) mayMean(other name) bool {
	short, _, _ := strings.Cut(strings.TrimSuffix(n.tagged, n.version), ":")
	return n.repository != other.repository && !strings.HasPrefix(n.tagged, n.repository) && strings.HasSuffix(other.repository, "/"+short)
}

// mayBe reports whether the runtime could resolve the name to one that it lists.
func (n name) mayBe(listed name) bool {
	return n.sameAs(listed) || n.mayMean(listed) && n.version == listed.version
}

// mayBring reports whether a pull of the name could give an image a listed one. A pull by tag brings the repository's digest too.
func (n name) mayBring(listed name) bool {
	return n.mayBe(listed) || listed.digested() && (n.repository == listed.repository || n.mayMean(listed))
}

// mayHaveBrought reports whether an image looks as if a pull of the name had brought it.
// The runtime may show an image before it gives it a tag, or any name.
func (n name) mayHaveBrought(image *rt.Image) bool {
	names := namesOf(image)
	tagged := slices.ContainsFunc(names, func(listed name) bool { return !listed.digested() })
	return len(names) == 0 || slices.ContainsFunc(names, n.mayBe) || !tagged && slices.ContainsFunc(names, n.mayBring)
}

// namesOf returns an image's tags and digests.
func namesOf(image *rt.Image) (names []name) {
	for _, text := range slices.Concat(image.GetRepoTags(), image.GetRepoDigests()) {
		if n, err := parseName(text); err == nil {
			names = append(names, n)
		}
	}
	return names
}

// imageRefs returns what a container says of its image. Runtimes differ in which holds the ID, and which a digest.
func imageRefs(c *rt.Container) []string {
	return []string{c.GetImageId(), c.GetImageRef(), c.GetImage().GetImage()}
}
