package version

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	utilversion "k8s.io/apimachinery/pkg/util/version"
)

// A Release is a minor release of Kubernetes: 37 is 1.37.
type Release int

// The range of releases that Keelson can behave as.
const (
	Oldest Release = 34
	Newest Release = Oldest + Release(len(tested)) - 1
)

// MaxSkew is how many releases a node may be behind its API server.
const MaxSkew = 3

// tested has the patch of each release, from Oldest on, that Keelson is tested against.
var tested = [...]int{3, 4, 3, 2}

func (r Release) String() string { return fmt.Sprintf("1.%d", int(r)) }

// ParseRelease reads a release that Keelson serves, such as "1.36".
func ParseRelease(text string) (Release, error) {
	minor, isV1 := strings.CutPrefix(strings.TrimPrefix(text, "v"), "1.")
	number, err := strconv.Atoi(minor)
	if r := Release(number); isV1 && err == nil && r.served() {
		return r, nil
	}
	return 0, fmt.Errorf("want a release from %s to %s, with no patch number", Oldest, Newest)
}

func (r Release) served() bool { return Oldest <= r && r <= Newest }

// Tested returns the version that Keelson is tested against in a release that it serves.
func (r Release) Tested() Kubernetes { return Kubernetes{r, tested[r-Oldest]} }

// A Kubernetes is a version of Kubernetes, without a vendor's suffix.
type Kubernetes struct {
	Release Release
	Patch   int
}

// Parse reads a version such as v1.36.2-eks-1.
func Parse(text string) (Kubernetes, error) {
	parsed, err := utilversion.ParseGeneric(text)
	if err != nil {
		return Kubernetes{}, err
	}
	if parsed.Major() != 1 {
		return Kubernetes{}, fmt.Errorf("%q is no version of Kubernetes 1", text)
	}
	return Kubernetes{Release(parsed.Minor()), int(parsed.Patch())}, nil
}

func (k Kubernetes) String() string { return fmt.Sprintf("v%s.%d", k.Release, k.Patch) }

// Compare orders versions from old to new.
func (k Kubernetes) Compare(other Kubernetes) int {
	return cmp.Or(cmp.Compare(k.Release, other.Release), cmp.Compare(k.Patch, other.Patch))
}

// Under returns the version to behave as under an API server: the newest that Keelson knows and that is newer than
// neither the server nor the pinned release, which may be 0. Under a server older than Oldest, that cannot hold.
func Under(server Kubernetes, pinned Release) Kubernetes {
	if server.Release < Oldest {
		return Kubernetes{Release: Oldest}
	}
	own := min(server.Release, cmp.Or(pinned, Newest)).Tested()
	if own.Compare(server) > 0 {
		return server
	}
	return own
}
