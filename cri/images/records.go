package images

import (
	"encoding/json"
	"errors"
	"log/slog"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	rt "k8s.io/cri-api/pkg/apis/runtime/v1"
	configv1beta1 "k8s.io/kubelet/config/v1beta1"
)

const (
	// preloadedSuffix marks, among a record's repositories, one under which the image was
	// on the node before its first pull. Stock never looks such a key up.
	preloadedSuffix = " (preloaded)"
	// settleTime is how long the runtime may still finish a pull that its caller has left.
	settleTime = time.Minute
)

// records remembers with which credentials each image was pulled. An image that has
// no record, and that no intent names, is preloaded. Readers never wait for the disk.
type records struct {
	pulledDir, pullingDir folder
	// saving keeps an older version of a file from overwriting a newer one.
	saving sync.Mutex

	mu sync.Mutex
	// Both are by file name.
	pulled  map[string]*pulledRecord
	intents map[string]*intent
}

type pulledRecord struct {
	configv1beta1.ImagePulledRecord
	// confirmed is the end of the last pull, even one that changed nothing.
	confirmed time.Time
	unsaved   bool
}

// An intent is a pull with a pod's own credentials whose outcome is not recorded yet.
type intent struct {
	name  name
	pulls int
	// abandoned is when a pull ended with no answer from the runtime, if one did.
	abandoned time.Time
}

func loadRecords(rootDir string) (*records, error) {
	dir := filepath.Join(rootDir, "image_manager")
	r := &records{
		pulledDir: folder(filepath.Join(dir, "pulled")), pullingDir: folder(filepath.Join(dir, "pulling")),
		pulled: map[string]*pulledRecord{}, intents: map[string]*intent{},
	}
	pulled, pulledErr := readAll[configv1beta1.ImagePulledRecord](r.pulledDir)
	for file, stored := range pulled {
		r.pulled[file] = &pulledRecord{ImagePulledRecord: stored}
	}
	intents, intentsErr := readAll[configv1beta1.ImagePullIntent](r.pullingDir)
	for file, stored := range intents {
		name, _ := parseName(stored.Image) // a bad name matches no image
		r.intents[file] = &intent{name: name, abandoned: time.Now()}
	}
	return r, errors.Join(pulledErr, intentsErr)
}

// lookup returns the repositories under which an image is preloaded, and the grants that
// count for a name. What every pod may have under one name it may have under all.
func (r *records) lookup(image *rt.Image, n name) (preloadedAs []string, granted map[string]grant) {
	r.mu.Lock()
	defer r.mu.Unlock()
	stored := r.pulled[fileName(image.GetId())]
	if stored == nil {
		if !r.intended(image, n) {
			for _, other := range append(namesOf(image), n) {
				preloadedAs = append(preloadedAs, other.repository)
			}
		}
		return preloadedAs, nil
	}
	granted = map[string]grant{}
	for key, g := range stored.CredentialMapping {
		if repository, marked := strings.CutSuffix(key, preloadedSuffix); marked {
			preloadedAs = append(preloadedAs, repository)
		} else if other, err := parseName(key); err == nil && (other.repository == n.repository || n.isID() || g.NodePodsAccessible) {
			granted[other.repository], _ = merge(granted[other.repository], g)
		}
	}
	return preloadedAs, granted
}

// intended reports whether a pull that is not recorded yet may have brought the image.
func (r *records) intended(image *rt.Image, n name) bool {
	for _, i := range r.intents {
		if i.name.sameAs(n) || i.name.mayHaveBrought(image) {
			return true
		}
	}
	return false
}

// markPreloaded notes on disk that an image is preloaded, if it is. It comes
// before begin, whose intent would make the image look like the pull's.
func (r *records) markPreloaded(image *rt.Image, n name) error {
	file := fileName(image.GetId())
	r.mu.Lock()
	if r.pulled[file] == nil && !r.intended(image, n) {
		stored := r.recordOf(image, n)
		names := namesOf(image)
		if len(names) == 0 {
			names = []name{{repository: image.GetId()}}
		}
		for _, had := range names {
			stored.CredentialMapping[had.repository+preloadedSuffix] = grant{}
		}
	}
	unsaved := r.pulled[file] != nil && r.pulled[file].unsaved
	r.mu.Unlock()
	if !unsaved {
		return nil
	}
	return r.savePulled(file)
}

// begin notes a pull on disk, so that after a crash its image is not taken for a preloaded one.
func (r *records) begin(n name) error {
	file := fileName(n.tagged)
	r.mu.Lock()
	if r.intents[file] == nil {
		r.intents[file] = &intent{name: n}
	}
	r.intents[file].pulls++
	r.mu.Unlock()
	err := r.saveIntent(file)
	if err != nil {
		r.end(n, true)
	}
	return err
}

// end follows begin. Unless the outcome is known and on disk, the intent stays until prune settles it.
func (r *records) end(n name, known bool) {
	file := fileName(n.tagged)
	r.mu.Lock()
	i := r.intents[file]
	if i.pulls--; !known {
		i.abandoned = time.Now()
	}
	over := i.pulls == 0 && i.abandoned.IsZero()
	if over {
		delete(r.intents, file)
	}
	r.mu.Unlock()
	if over {
		logUnsaved(r.saveIntent(file))
	}
}

// add records who may use an image under a name, and reports whether that is on disk.
func (r *records) add(image *rt.Image, n name, g grant) bool {
	r.mu.Lock()
	r.recordOf(image, n)
	r.mu.Unlock()
	return r.extend(image.GetId(), n.repository, g)
}

// extend adds to an image's record, if it still has one, and reports whether that is on disk.
func (r *records) extend(id, repository string, g grant) bool {
	file := fileName(id)
	r.mu.Lock()
	stored := r.pulled[file]
	if stored == nil || stored.CredentialMapping == nil {
		r.mu.Unlock()
		return false
	}
	if merged, changed := merge(stored.CredentialMapping[repository], g); changed {
		stored.CredentialMapping[repository], stored.unsaved = merged, true
	}
	unsaved := stored.unsaved
	r.mu.Unlock()
	return !unsaved || logUnsaved(r.savePulled(file))
}

// recordOf returns an image's record, or starts one that keeps the image usable under the names that it had.
func (r *records) recordOf(image *rt.Image, pulledAs name) *pulledRecord {
	file := fileName(image.GetId())
	stored := r.pulled[file]
	if stored == nil {
		stored = &pulledRecord{unsaved: true}
		stored.CredentialMapping = map[string]grant{}
		names := namesOf(image)
		// If the runtime resolved an alias, any of the names may be the pull's.
		recognized := slices.ContainsFunc(names, pulledAs.mayBring)
		for _, n := range names {
			intended := slices.ContainsFunc(slices.Collect(maps.Values(r.intents)), func(i *intent) bool { return i.name.mayBring(n) })
			if recognized && !pulledAs.mayBring(n) && !intended {
				stored.CredentialMapping[n.repository+preloadedSuffix] = grant{}
			}
		}
		r.pulled[file] = stored
	}
	if stored.CredentialMapping == nil {
		stored.CredentialMapping = map[string]grant{}
	}
	stored.ImageRef, stored.confirmed = image.GetId(), time.Now()
	return stored
}

// prune takes all the images that the runtime had at a time. It settles the abandoned
// intents, drops the records of other images, and writes those that the disk lacks.
func (r *records) prune(images []*rt.Image, listed time.Time) {
	onDisk, err := r.pulledDir.names()
	logUnsaved(err)
	present := map[string]bool{}
	var changed, settled []string
	r.mu.Lock()
	for _, image := range images {
		present[fileName(image.GetId())] = true
	}
	for file, i := range r.intents {
		if i.pulls > 0 || listed.Sub(i.abandoned) < settleTime {
			continue
		}
		for _, image := range images {
			if slices.ContainsFunc(namesOf(image), i.name.mayBe) {
				r.recordOf(image, i.name)
			}
		}
		settled = append(settled, file)
	}
	for file, stored := range r.pulled {
		if !present[file] && stored.confirmed.Before(listed) {
			delete(r.pulled, file)
			changed = append(changed, file)
		} else if stored.unsaved || !slices.Contains(onDisk, file) {
			changed = append(changed, file)
		}
	}
	r.mu.Unlock()
	saved := true
	for _, file := range changed {
		saved = logUnsaved(r.savePulled(file)) && saved
	}
	for _, file := range settled {
		r.mu.Lock()
		if i := r.intents[file]; saved && i != nil && i.pulls == 0 && i.abandoned.Before(listed) {
			delete(r.intents, file)
		}
		r.mu.Unlock()
		logUnsaved(r.saveIntent(file))
	}
}

// remove drops the record of an image that was removed at a time, unless it has been pulled since.
func (r *records) remove(id string, removed time.Time) {
	file := fileName(id)
	r.mu.Lock()
	if stored := r.pulled[file]; stored != nil && stored.confirmed.Before(removed) {
		delete(r.pulled, file)
	}
	r.mu.Unlock()
	logUnsaved(r.savePulled(file))
}

// savePulled makes a file say what the memory does.
func (r *records) savePulled(file string) (err error) {
	r.saving.Lock()
	defer r.saving.Unlock()
	var text []byte
	r.mu.Lock()
	stored := r.pulled[file]
	if stored != nil {
		stored.TypeMeta, stored.LastUpdatedTime = header("ImagePulledRecord"), metav1.Now()
		text, _ = json.Marshal(stored.ImagePulledRecord) // it holds only strings and a time
	}
	r.mu.Unlock()
	if err = r.pulledDir.put(file, text); err == nil && stored != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		now, _ := json.Marshal(stored.ImagePulledRecord)
		stored.unsaved = !slices.Equal(now, text)
	}
	return err
}

func (r *records) saveIntent(file string) error {
	r.saving.Lock()
	defer r.saving.Unlock()
	var text []byte
	r.mu.Lock()
	if i := r.intents[file]; i != nil {
		text, _ = json.Marshal(configv1beta1.ImagePullIntent{TypeMeta: header("ImagePullIntent"), Image: i.name.tagged}) // it holds only strings
	}
	r.mu.Unlock()
	return r.pullingDir.put(file, text)
}

// logUnsaved reports whether all went well.
func logUnsaved(err error) bool {
	if err != nil {
		slog.Warn("Cannot update the records of image pulls on disk", "err", err)
	}
	return err == nil
}
