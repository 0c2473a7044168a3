package images

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// withReleaseTags adds to each stand-in the tags under which a release's e2e suites ask for it. The lab's own tests
// use the tags that are written here, whatever the release.
func withReleaseTags(all []image, source string) ([]image, error) {
	path := filepath.Join(source, "test/utils/image/manifest.go")
	manifest, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	wanted := regexp.MustCompile(`Config\{list\.(\w+), "([^"]+)", "([^"]+)"\}`).FindAllStringSubmatch(string(manifest), -1)
	if len(wanted) == 0 {
		return nil, fmt.Errorf("%s lists no image in the form that is known", path)
	}
	folders := map[string]string{"PromoterE2eRegistry": "e2e-test-images/", "BuildImageRegistry": "build-image/", "GcRegistry": "", "GcEtcdRegistry": ""}
	for _, i := range all {
		repository, tag, _ := strings.Cut(i.name, ":")
		for _, match := range wanted {
			if folder, known := folders[match[1]]; known && folder+match[2] == repository && match[3] != tag {
				all = append(all, image{repository + ":" + match[3], i.config, i.layers})
			}
		}
	}
	return all, nil
}
