package dev.statestore.hook;

import static org.junit.jupiter.api.Assertions.assertEquals;

import dev.statestore.hook.LivenessProber.Worker;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;

/** Checks the prober's decisions on given probe results. No socket is opened. */
final class LivenessProberTest {
    private static final int TIMEOUT_SECONDS = 4;
    private static final List<Object> NONE = List.of();

    private final LivenessProber prober = new LivenessProber(TIMEOUT_SECONDS);
    private final List<Worker> workers =
            IntStream.range(0, 4).mapToObj(index -> new Worker(index, "host-" + index, _ -> {})).toList();

    /**
     * Records {@code rounds} and returns the indexes of the workers that are lost after the last one. A round has
     * one character per worker: {@code +} answered, {@code -} did not answer, {@code ?} was not probed.
     */
    private List<Object> recordRounds(String... rounds) {
        List<Worker> lostWorkers = List.of();
        for (String round : rounds) {
            assertEquals(List.of(), lostWorkers, "a worker was lost before the last round");
            Map<Worker, Boolean> answers = new HashMap<>();
            for (int index = 0; index < round.length(); index++) {
                if (round.charAt(index) != '?') {
                    answers.put(workers.get(index), round.charAt(index) == '+');
                }
            }
            lostWorkers = prober.findLostWorkers(answers);
        }
        return lostWorkers.stream().map(worker -> worker.id).sorted().toList();
    }

    @Test
    void workerIsLostAtTheTimeout() {
        assertEquals(List.of(1), recordRounds("+++", "+-+", "+-+", "+-+"));
    }

    @Test
    void singleWorkerCanBeLost() {
        assertEquals(List.of(0), recordRounds("+", "-", "-", "-"));
    }

    @Test
    void halfOfTheWorkersCanBeLostTogether() {
        assertEquals(List.of(0, 1), recordRounds("++++", "--++", "--++", "--++"));
    }

    @Test
    void answerRestartsTheTimeout() {
        assertEquals(List.of(0), recordRounds("++", "-+", "-+", "++", "-+", "-+", "-+"));
    }

    @Test
    void unsentProbeNeitherAdvancesNorRestartsTheTimeout() {
        assertEquals(List.of(0), recordRounds("++", "-+", "-+", "?+", "?+", "-+"));
    }

    @Test
    void workerThatNeverAnsweredIsNeverLost() {
        assertEquals(NONE, recordRounds("-+", "-+", "-+", "-+", "-+"));
    }

    @Test
    void workersThatNeverAnsweredDoNotCountTowardsAMajority() {
        assertEquals(List.of(2), recordRounds("--++", "---+", "---+", "---+"));
    }

    @Test
    void noWorkerIsLostWhileAMajorityIsUnresponsive() {
        assertEquals(NONE, recordRounds("+++", "--+", "--+", "--+", "--+", "-++", "-++"));
    }
}
