package images

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	v1 "k8s.io/api/core/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	configv1beta1 "k8s.io/kubelet/config/v1beta1"
)

const (
	secretImage = "registry.test/private:1"
	secretID    = "sha256:0123abcd"
)

func newPrivateNode(t *testing.T, v Verification) *node {
	n := newNode(t, Options{Verification: v})
	n.ids = map[string]string{secretImage: secretID, "registry.test/private:2": secretID, "mirror.test/app:1": secretID}
	n.addSecret("right")
	n.addSecret("wrong")
	return n
}

// restart leaves the Puller only what is on disk.
func (n *node) restart(t *testing.T) {
	t.Helper()
	var err error
	if n.Puller, err = New(n, n, n.recorder, Options{RootDir: n.root, Accounts: n, Verification: n.options.Verification}); err != nil {
		t.Fatal(err)
	}
}

// allows reports whether a pod gets an image with no help from the registry.
func (n *node) allows(pod *v1.Pod, image string) bool {
	return n.ensure(context.Background(), pod, image, v1.PullNever).Reason == ""
}

func (n *node) files(kind string) int {
	files, _ := filepath.Glob(filepath.Join(n.root, "image_manager", kind, "*"))
	return len(files)
}

func TestAPrivateImageIsOnlyForThoseWithItsCredentials(t *testing.T) {
	n := newPrivateNode(t, Verification{})
	expect(t, "the owner", n.ensure(t.Context(), podWith("owner", "wrong", "right"), secretImage, v1.PullIfNotPresent).Reason, "")
	expect(t, "intents", n.files("pulling"), 0)
	n.present["registry.test/private:2"] = true
	n.stored["copy"] = n.stored["right"].DeepCopy()
	n.stored["copy"].Name, n.stored["copy"].UID = "copy", "id-copy"
	n.containers = map[string][]*rt.Container{"running": {{ImageId: secretID}}, "mounting": {{Id: secretID}}, "stranger": {{ImageId: "other"}}}
	mounting := podWith("mounting")
	mounting.Spec.Volumes = []v1.Volume{{VolumeSource: v1.VolumeSource{Image: &v1.ImageVolumeSource{}}}}
	for range 2 {
		for _, image := range []string{secretImage, "registry.test/private:2", secretID} {
			expect(t, image+" with no Secret", n.allows(podWith("stranger"), image), false)
			expect(t, image+" with the Secret that failed", n.allows(podWith("mistaken", "wrong"), image), false)
			expect(t, image+" with the login in another Secret", n.allows(podWith("peer", "copy"), image), true)
			expect(t, image+" for a pod that runs it", n.allows(podWith("running", "deleted"), image), true)
			expect(t, image+" for a pod that mounts it", n.allows(mounting, image), true)
		}
		n.restart(t)
	}
	expect(t, "a pull with no Secret", n.ensure(t.Context(), podWith("stranger"), secretImage, v1.PullIfNotPresent).Reason, ReasonPull)
	n.addSecret("rotated")
	n.stored["copy"].Data = n.stored["rotated"].Data
	expect(t, "a known Secret with a new password", n.allows(podWith("peer", "copy"), secretImage), true)
}

func TestWhatTheNodeCanPullIsForEveryPod(t *testing.T) {
	n := newPrivateNode(t, Verification{Policy: configv1beta1.AlwaysVerify})
	if err := os.WriteFile(n.nodeFiles[0], n.stored["right"].Data[v1.DockerConfigJsonKey], 0o600); err != nil {
		t.Fatal(err)
	}
	for _, image := range []string{secretImage, "public"} {
		expect(t, image, n.ensure(t.Context(), podWith("first", "right"), image, v1.PullIfNotPresent).Reason, "")
		expect(t, image+" for another pod", n.allows(podWith("second"), image), true)
	}
}

func TestEachVerificationPolicy(t *testing.T) {
	images := []string{secretImage, "old.test/team/app:1", "old.test/exact:1", "old.test/exactly:1"}
	for policy, want := range map[configv1beta1.ImagePullCredentialsVerificationPolicy]string{
		"": "-+++", "NeverVerifyPreloadedImages": "-+++", "NeverVerify": "++++", "NeverVerifyAllowlistedImages": "-++-", "AlwaysVerify": "----",
	} {
		n := newPrivateNode(t, Verification{policy, []string{"registry.test/*", "old.test/team/*", "old.test/exact"}})
		expect(t, "the pull", n.ensure(t.Context(), podWith("owner", "right"), secretImage, v1.PullIfNotPresent).Reason, "")
		got := ""
		for _, image := range images {
			n.present[image] = true
			got += map[bool]string{true: "+", false: "-"}[n.allows(podWith("stranger"), image)]
		}
		expect(t, string(policy), got, want)
	}
}

func TestAPullTakesNoPreloadedImageFromOtherPods(t *testing.T) {
	for _, preloaded := range []string{secretImage, "registry.test/private:2", "mirror.test/app:1"} {
		synctest.Test(t, func(t *testing.T) {
			n := newPrivateNode(t, Verification{})
			n.present[preloaded], n.pullTime = true, time.Minute
			go func() {
				expect(t, "the pull", n.ensure(t.Context(), podWith("owner", "right"), secretImage, v1.PullAlways).Reason, "")
			}()
			synctest.Wait()
			expect(t, preloaded+" during the pull", n.allows(podWith("stranger"), preloaded), true)
			time.Sleep(2 * time.Minute)
			n.restart(t)
			expect(t, preloaded+" after it", n.allows(podWith("stranger"), preloaded), true)
			expect(t, "the pulled name", n.allows(podWith("stranger"), secretImage), true)
			n.options.Verification.Policy = configv1beta1.AlwaysVerify
			expect(t, preloaded+" under AlwaysVerify", n.allows(podWith("stranger"), preloaded), false)
		})
	}
}

func TestNodeAccessibleImageIsAccessibleUnderAllItsNames(t *testing.T) {
	n := newPrivateNode(t, Verification{})
	expect(t, "the pull", n.ensure(t.Context(), podWith("first"), "mirror.test/app:1", v1.PullIfNotPresent).Reason, "")
	n.present[secretImage] = true
	expect(t, "a name that a public image got later", n.allows(podWith("stranger"), secretImage), true)

	n = newPrivateNode(t, Verification{})
	expect(t, "the pull", n.ensure(t.Context(), podWith("owner", "right"), secretImage, v1.PullIfNotPresent).Reason, "")
	n.present["mirror.test/app:1"] = true
	expect(t, "a name that a private image got later", n.allows(podWith("stranger"), "mirror.test/app:1"), false)

	for allowed, want := range map[string]bool{"mirror.test/app": true, "registry.test/private": false} {
		n = newPrivateNode(t, Verification{configv1beta1.NeverVerifyAllowlistedImages, []string{allowed}})
		n.present["mirror.test/app:1"] = true
		expect(t, "the pull", n.ensure(t.Context(), podWith("owner", "right"), secretImage, v1.PullIfNotPresent).Reason, "")
		expect(t, "the pulled name, with "+allowed+" allowed", n.allows(podWith("stranger"), secretImage), want)
	}
}

func TestAnImageThatIsListedByAnotherNameThanItsPullsStaysPrivate(t *testing.T) {
	n := newPrivateNode(t, Verification{})
	alias, _ := parseName("alias:1")
	n.present[secretImage] = true
	n.records.add(&rt.Image{Id: secretID, RepoTags: []string{secretImage}}, alias, grant{})
	expect(t, "a stranger", n.allows(podWith("stranger"), secretImage), false)
}

func TestAPreloadedImageStaysSoWhenItsPullIsCutShort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newPrivateNode(t, Verification{})
		n.present[secretImage], n.pullTime = true, time.Hour
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		expect(t, "the pull", n.ensure(ctx, podWith("owner", "right"), secretImage, v1.PullAlways).Reason, context.DeadlineExceeded.Error())
		synctest.Wait()
		n.restart(t)
		expect(t, "after a restart", n.allows(podWith("stranger"), secretImage), true)
		time.Sleep(abandonedPullTimeout)
		n.records.prune([]*rt.Image{{Id: secretID, RepoTags: []string{secretImage}}}, time.Now())
		expect(t, "intents", n.files("pulling"), 0)
		expect(t, "once settled", n.allows(podWith("stranger"), secretImage), true)
	})
}

func TestAPullByTagTakesNoUntaggedImageFromOtherPods(t *testing.T) {
	digest := fmt.Sprintf("registry.test/private@sha256:%x", sha256.Sum256(nil))
	for _, c := range []struct{ had, id string }{{digest, secretID}, {secretID, secretID}, {digest, "sha256:4567"}} {
		n := newPrivateNode(t, Verification{})
		n.ids[c.had], n.present[c.had] = c.id, true
		expect(t, "the pull", n.ensure(t.Context(), podWith("owner", "right"), secretImage, v1.PullIfNotPresent).Reason, "")
		n.restart(t)
		expect(t, c.had, n.allows(podWith("stranger"), c.had), true)
		expect(t, "the pulled name, beside "+c.id, n.allows(podWith("stranger"), secretImage), c.id == secretID)
	}
}

func TestImageFromAnUnfinishedPullIsNotMarkedPreloaded(t *testing.T) {
	digest := fmt.Sprintf("registry.test/private@sha256:%x", sha256.Sum256(nil))
	for _, brought := range []string{secretImage, digest, secretID} {
		n := newPrivateNode(t, Verification{})
		unfinished, _ := parseName(secretImage)
		expect(t, "the intent", n.records.begin(unfinished), nil)
		n.ids[brought], n.present[brought] = secretID, true
		expect(t, "the next pull", n.ensure(t.Context(), podWith("owner", "right"), secretImage, v1.PullAlways).Reason, "")
		expect(t, brought, n.allows(podWith("stranger"), brought), false)
	}
}

func TestAPullThatIsCutShortLeavesNoPreloadedImage(t *testing.T) {
	for _, crash := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			n := newPrivateNode(t, Verification{})
			n.pullTime = time.Hour
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			expect(t, "the pull", n.ensure(ctx, podWith("owner", "right"), secretImage, v1.PullIfNotPresent).Reason, context.DeadlineExceeded.Error())
			synctest.Wait()
			n.present[secretImage] = true
			if crash {
				n.restart(t)
			}
			expect(t, "by name", n.allows(podWith("stranger"), secretImage), false)
			expect(t, "by ID", n.allows(podWith("stranger"), secretID), false)
			time.Sleep(abandonedPullTimeout)
			n.records.prune([]*rt.Image{{Id: secretID, RepoTags: []string{secretImage}}}, time.Now())
			expect(t, "intents", n.files("pulling"), 0)
			n.restart(t)
			expect(t, "once settled", n.allows(podWith("stranger"), secretImage), false)
		})
	}
}

func TestAnImageImportedAfterAFailedPullIsPreloaded(t *testing.T) {
	n := newPrivateNode(t, Verification{})
	expect(t, "the pull", n.ensure(t.Context(), podWith("owner", "wrong"), secretImage, v1.PullIfNotPresent).Reason, ReasonPull)
	n.present[secretImage] = true
	expect(t, "the import", n.allows(podWith("stranger"), secretImage), true)
}

func TestRecordsGoWithTheirImagesAndNotBefore(t *testing.T) {
	n := newPrivateNode(t, Verification{})
	listed := time.Now().Add(-time.Second)
	expect(t, "the pull", n.ensure(t.Context(), podWith("owner", "right"), secretImage, v1.PullIfNotPresent).Reason, "")
	if err := os.RemoveAll(filepath.Join(n.root, "image_manager")); err != nil {
		t.Fatal(err)
	}
	n.records.prune(nil, listed)
	n.records.remove(secretID, listed)
	expect(t, "records, after a list from before the pull", n.files("pulled"), 1)
	n.records.prune(nil, time.Now().Add(time.Second))
	expect(t, "records, after a later one", n.files("pulled"), 0)
}

func TestStocksRecordsAreReadAndABrokenOneGrantsNothing(t *testing.T) {
	hash := sha256.Sum256([]byte(`{"username":"u","password":"right"}`))
	stock := fmt.Sprintf(`{"kind":"ImagePulledRecord","apiVersion":"kubelet.config.k8s.io/v1beta1","imageRef":%q,"credentialMapping":{"registry.test/private":
		{"kubernetesSecrets":[{"uid":"1","namespace":"a","name":"b","credentialHash":"%x"}],"kubernetesServiceAccounts":[{"uid":"","namespace":"shop","name":"puller"}]}}}`, secretID, hash)
	for text, sound := range map[string]bool{stock: true, stock[:50]: false} {
		n := newPrivateNode(t, Verification{})
		n.present[secretImage], n.broken = true, errors.New("the registry is away")
		if err := n.records.pulledDir.put(fmt.Sprintf("sha256-%x", sha256.Sum256([]byte(secretID))), []byte(text)); err != nil {
			t.Fatal(err)
		}
		n.restart(t)
		byAccount := podWith("account")
		byAccount.Spec.ServiceAccountName = "puller"
		expect(t, "by its account", n.allows(byAccount, secretImage), sound)
		expect(t, "by its login", n.allows(podWith("peer", "right"), secretImage), sound)
		expect(t, "a stranger", n.allows(podWith("stranger"), secretImage), false)
	}
}

func TestARecordServesStockUnderEverySpellingOfItsRepository(t *testing.T) {
	const hub = "app docker.io/app docker.io/library/app index.docker.io/app index.docker.io/library/app library/app"
	for key, want := range map[string]string{
		"app": hub, "docker.io/library/app": hub, "registry.test/app": "registry.test/app",
		"docker.io/registry.test/app": "docker.io/registry.test/app index.docker.io/registry.test/app",
	} {
		n := newPrivateNode(t, Verification{Policy: configv1beta1.AlwaysVerify})
		full, _ := parseName(key)
		n.ids[full.canonical], n.present[full.canonical] = secretID, true
		stock := fmt.Sprintf(`{"apiVersion":"kubelet.config.k8s.io/v1beta1","imageRef":%q,"credentialMapping":{%q:{"nodePodsAccessible":true}}}`, secretID, key)
		expect(t, "stock's write", n.records.pulledDir.put(fileName(secretID), []byte(stock)), nil)
		n.restart(t)
		expect(t, key+" by its full name", n.allows(podWith("stranger"), full.canonical), true)
		n.records.prune([]*rt.Image{{Id: secretID}}, time.Now())
		files, err := readAll[configv1beta1.ImagePulledRecord](n.records.pulledDir)
		expect(t, "the read", err, nil)
		grants := files[fileName(secretID)].CredentialMapping
		maps.DeleteFunc(grants, func(_ string, g grant) bool { return !g.NodePodsAccessible })
		expect(t, "the keys for "+key, strings.Join(slices.Sorted(maps.Keys(grants)), " "), want)
	}
}

func TestAnAllowlistMaySpellARepositoryAsPodsDo(t *testing.T) {
	for entry, valid := range map[string]bool{"nginx": true, "team/app": true, "team/*": true, "host:5000/app": true, "nginx:1": false, "nginx:latest": false, "*": false, "a/*/*": false} {
		expect(t, entry+" is valid", IsAllowlistEntry(entry), valid)
	}
	v := Verification{configv1beta1.NeverVerifyAllowlistedImages, []string{"nginx", "team/*", "registry.test/*"}}
	for repository, want := range map[string]bool{
		"docker.io/library/nginx": true, "docker.io/team/app": true, "other.test/nginx": false, "other.test/team/app": false, "docker.io/registry.test/app": false,
	} {
		expect(t, repository+" is exempt", v.exempts([]string{repository}), want)
	}
}

func TestTheRecordsFolderIsThereBeforeAnyPull(t *testing.T) {
	if _, err := os.Stat(filepath.Join(newNode(t, Options{}).root, "image_manager")); err != nil {
		t.Error(err)
	}
}
