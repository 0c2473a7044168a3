package objects

import (
	"testing"

	v1 "k8s.io/api/core/v1"
)

func TestSecretValuesAreIncompleteIfOneThatAContainerHadCannotBeRead(t *testing.T) {
	store, ended := New(nil), &v1.Pod{Spec: v1.PodSpec{ImagePullSecrets: []v1.LocalObjectReference{{Name: "login"}}}}
	if _, complete := store.SecretValues(t.Context(), ended); !complete {
		t.Error("a pull secret counts, though no container sees it")
	}
	ended.Spec.Volumes = []v1.Volume{{VolumeSource: v1.VolumeSource{Secret: &v1.SecretVolumeSource{SecretName: "db"}}}}
	if _, complete := store.SecretValues(t.Context(), ended); complete {
		t.Error("a Secret that cannot be read is taken for known")
	}
}
