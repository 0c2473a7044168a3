package images

import (
	"cmp"
	"encoding/json"
	"errors"
	"log/slog"
	"maps"
	"os"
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
	// preloadedSuffix marks a repository in a record under which the image was present before its first pull.
	// Stock never looks up such a key.
	preloadedSuffix = " (preloaded)"
	// abandonedPullTimeout is how long the runtime may still finish a pull after the call was cancelled.
	abandonedPullTimeout = time.Minute
	filePrefix           = "sha256-"
)

// records holds the credentials with which each image was pulled, in stock's files. An image that has no
// record and matches no intent is preloaded. Reads are served from memory.
type records struct {
	pulledDir, pullingDir recordDir
	// saving keeps an older version of a file from overwriting a newer one.
	saving sync.Mutex

	mu sync.Mutex
	// Both are by file name.
	pulled  map[string]*pulledRecord
	intents map[string]*intent
}

type pulledRecord struct {
	configv1beta1.ImagePulledRecord
	// lastPulled is the end of the last pull, even one that changed nothing.
	lastPulled time.Time
	unsaved    bool
}

// An intent is a pull with a pod's own credentials whose outcome is not recorded yet.
type intent struct {
	name  name
	pulls int
	// abandoned is when a pull last ended without its outcome being recorded, or zero.
	abandoned time.Time
}

func loadRecords(rootDir string) (*records, error) {
	dir := filepath.Join(rootDir, "image_manager")
	_ = os.Mkdir(dir, 0o700) // Stock has it from the start. A full disk must not stop that, and each write makes it again.
	r := &records{
		pulledDir: recordDir(filepath.Join(dir, "pulled")), pullingDir: recordDir(filepath.Join(dir, "pulling")),
		pulled: map[string]*pulledRecord{}, intents: map[string]*intent{},
	}
	pulled, pulledErr := readAll[configv1beta1.ImagePulledRecord](r.pulledDir)
	for file, stored := range pulled {
		keys := len(stored.CredentialMapping)
		stored.CredentialMapping = byRepository(stored.CredentialMapping)
		r.pulled[file] = &pulledRecord{ImagePulledRecord: stored, unsaved: len(bySpelling(stored.CredentialMapping)) != keys}
	}
	intents, intentsErr := readAll[configv1beta1.ImagePullIntent](r.pullingDir)
	for file, stored := range intents {
		name, _ := parseName(stored.Image) // a bad name matches no image
		r.intents[file] = &intent{name: name, abandoned: time.Now()}
	}
	return r, errors.Join(pulledErr, intentsErr)
}

// bySpelling repeats each grant under all the spellings of its repository, for the file. Stock 1.34 looks up the full
// name, and later releases the name as the pod has it.
func bySpelling(grants map[string]grant) map[string]grant {
	all := map[string]grant{}
	for repository, g := range grants {
		for _, key := range spellings(repository) {
			all[key] = g
		}
	}
	return all
}

// byRepository undoes bySpelling, and joins the grants that stock has recorded under different spellings.
func byRepository(grants map[string]grant) map[string]grant {
	all := map[string]grant{}
	for key, g := range grants {
		if n, err := parseName(key); err == nil {
			key = n.repository
		}
		all[key], _ = merge(all[key], g)
	}
	return all
}

// text returns the contents of the record's file.
func (p *pulledRecord) text() []byte {
	stored := p.ImagePulledRecord
	stored.CredentialMapping = bySpelling(stored.CredentialMapping)
	text, _ := json.Marshal(stored) // it holds only strings and a time
	return text
}

func (r *records) counts() (pulled, intents int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.pulled), len(r.intents)
}

// lookup returns the repositories under which an image is preloaded, and the grants that apply to a name. An
// image that every pod may use under one name is open to them under all its names.
func (r *records) lookup(image *rt.Image, n name) (preloadedAs []string, granted map[string]grant) {
	r.mu.Lock()
	defer r.mu.Unlock()
	stored := r.pulled[fileName(image.GetId())]
	if stored == nil {
		if !r.matchesIntent(image, n) {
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
		} else if key == n.repository || n.isID() || g.NodePodsAccessible {
			granted[key] = g
		}
	}
	return preloadedAs, granted
}

// matchesIntent reports whether the image could be from a pull that is not recorded yet. The caller holds mu.
func (r *records) matchesIntent(image *rt.Image, n name) bool {
	for _, i := range r.intents {
		if i.name.sameAs(n) || i.name.mayHavePulled(image) {
			return true
		}
	}
	return false
}

// markPreloaded saves that an image is preloaded, if it is. Call it before begin, whose intent would match the image.
func (r *records) markPreloaded(image *rt.Image, n name) error {
	file := fileName(image.GetId())
	r.mu.Lock()
	if r.pulled[file] == nil && !r.matchesIntent(image, n) {
		stored := r.recordOf(image, n)
		names := namesOf(image)
		if len(names) == 0 {
			names = []name{{repository: image.GetId()}}
		}
		for _, existing := range names {
			stored.CredentialMapping[existing.repository+preloadedSuffix] = grant{}
		}
	}
	unsaved := r.pulled[file] != nil && r.pulled[file].unsaved
	r.mu.Unlock()
	if !unsaved {
		return nil
	}
	return r.savePulled(file)
}

// begin saves a pull's intent, so that after a crash its image is not taken for a preloaded one.
func (r *records) begin(n name) error {
	file := fileName(n.tagged)
	r.mu.Lock()
	r.intents[file] = cmp.Or(r.intents[file], &intent{name: n})
	r.intents[file].pulls++
	r.mu.Unlock()
	err := r.saveIntent(file)
	if err != nil {
		r.end(n, true)
	}
	return err
}

// end follows begin. Unless the outcome is recorded on disk, the intent stays until prune expires it.
func (r *records) end(n name, recorded bool) {
	file := fileName(n.tagged)
	r.mu.Lock()
	i := r.intents[file]
	if i.pulls--; !recorded {
		i.abandoned = time.Now()
	}
	finished := i.pulls == 0 && i.abandoned.IsZero()
	if finished {
		delete(r.intents, file)
	}
	r.mu.Unlock()
	if finished {
		logSaveError(r.saveIntent(file))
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
	if stored == nil || stored.ImageRef == "" { // a damaged record has no ImageRef
		r.mu.Unlock()
		return false
	}
	if merged, changed := merge(stored.CredentialMapping[repository], g); changed {
		stored.CredentialMapping[repository], stored.unsaved = merged, true
	}
	unsaved := stored.unsaved
	r.mu.Unlock()
	return !unsaved || logSaveError(r.savePulled(file))
}

// recordOf returns an image's record. A new record marks the image's earlier names as preloaded, so that they
// stay usable. The caller holds mu.
func (r *records) recordOf(image *rt.Image, pulledAs name) *pulledRecord {
	file := fileName(image.GetId())
	stored := r.pulled[file]
	if stored == nil {
		stored = &pulledRecord{unsaved: true}
		stored.CredentialMapping = map[string]grant{}
		names := namesOf(image)
		// If the runtime resolved an alias, any of the names may be the pull's.
		recognized := slices.ContainsFunc(names, pulledAs.mayAddName)
		for _, n := range names {
			matchesIntent := slices.ContainsFunc(slices.Collect(maps.Values(r.intents)), func(i *intent) bool { return i.name.mayAddName(n) })
			if recognized && !pulledAs.mayAddName(n) && !matchesIntent {
				stored.CredentialMapping[n.repository+preloadedSuffix] = grant{}
			}
		}
		r.pulled[file] = stored
	}
	stored.ImageRef, stored.lastPulled = image.GetId(), time.Now()
	return stored
}

// prune takes all the images that the runtime had at the time listed. It expires abandoned intents, drops the
// records of absent images, and rewrites the records that are missing on disk.
func (r *records) prune(images []*rt.Image, listed time.Time) {
	onDisk, err := r.pulledDir.names()
	logSaveError(err)
	present := map[string]bool{}
	var changed, expired []string
	r.mu.Lock()
	for _, image := range images {
		present[fileName(image.GetId())] = true
	}
	for file, i := range r.intents {
		if i.pulls > 0 || listed.Sub(i.abandoned) < abandonedPullTimeout {
			continue
		}
		for _, image := range images {
			if slices.ContainsFunc(namesOf(image), i.name.mayResolveTo) {
				r.recordOf(image, i.name)
			}
		}
		expired = append(expired, file)
	}
	for file, stored := range r.pulled {
		if !present[file] && stored.lastPulled.Before(listed) {
			delete(r.pulled, file)
			changed = append(changed, file)
		} else if stored.unsaved || !slices.Contains(onDisk, file) {
			changed = append(changed, file)
		}
	}
	r.mu.Unlock()
	saved := true
	for _, file := range changed {
		saved = logSaveError(r.savePulled(file)) && saved
	}
	for _, file := range expired {
		r.mu.Lock()
		if i := r.intents[file]; saved && i != nil && i.pulls == 0 && i.abandoned.Before(listed) {
			delete(r.intents, file)
		}
		r.mu.Unlock()
		logSaveError(r.saveIntent(file))
	}
}

// remove drops the record of an image that was removed at a time, unless it has been pulled since.
func (r *records) remove(id string, removed time.Time) {
	file := fileName(id)
	r.mu.Lock()
	if stored := r.pulled[file]; stored != nil && stored.lastPulled.Before(removed) {
		delete(r.pulled, file)
	}
	r.mu.Unlock()
	logSaveError(r.savePulled(file))
}

// savePulled writes a record's file, or removes the file if the record is gone.
func (r *records) savePulled(file string) (err error) {
	r.saving.Lock()
	defer r.saving.Unlock()
	var text []byte
	r.mu.Lock()
	stored := r.pulled[file]
	if stored != nil {
		stored.TypeMeta, stored.LastUpdatedTime = typeMeta("ImagePulledRecord"), metav1.Now()
		text = stored.text()
	}
	r.mu.Unlock()
	if err = r.pulledDir.put(file, text); err == nil && stored != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		stored.unsaved = !slices.Equal(stored.text(), text)
	}
	return err
}

func (r *records) saveIntent(file string) error {
	r.saving.Lock()
	defer r.saving.Unlock()
	var text []byte
	r.mu.Lock()
	if i := r.intents[file]; i != nil {
		text, _ = json.Marshal(configv1beta1.ImagePullIntent{TypeMeta: typeMeta("ImagePullIntent"), Image: i.name.tagged}) // it holds only strings
	}
	r.mu.Unlock()
	return r.pullingDir.put(file, text)
}

func logSaveError(err error) bool {
	if err != nil {
		slog.Warn("Cannot update the records of image pulls on disk", "err", err)
	}
	return err == nil
}
