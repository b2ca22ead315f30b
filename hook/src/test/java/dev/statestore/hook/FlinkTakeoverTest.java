package dev.statestore.hook;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.statestore.hook.FlinkStubs.Graph;
import dev.statestore.hook.FlinkStubs.JobMaster;
import dev.statestore.hook.FlinkStubs.ResourceManager;
import dev.statestore.hook.FlinkStubs.Vertex;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;

/** Worker a is lost, and workers b and c survive. */
final class FlinkTakeoverTest extends HookTestBase {
    private final JobMaster jobMaster = new JobMaster();
    private final ResourceManager resourceManager = new ResourceManager();
    private FlinkJob job;
    private int attempt;

    @BeforeEach
    void startJob() throws Exception {
        job = new FlinkJob(jobMaster);
        FlinkJob.JOBS.add(job);
        FlinkSlotRequest.resourceManager = resourceManager;
        jobMaster.allocations.addAll(List.of("b1", "c1"));
        List<String> workers = List.of("a1", "a", "b", "c");
        RouteServer.routes = Map.of("job/a1", workers, "job/a2", workers, "job/b1", List.of("b1", "b", "c"));
        RouteServer.lastOperatorRequestNs = System.nanoTime();
    }

    @AfterEach
    void stopJobWithoutError() {
        FlinkJob.JOBS.clear();
        assertNull(Agent.status.getError());
    }

    private CompletableFuture<Void> restartJob(String... allocations) throws Exception {
        attempt++;
        return restartRegion(Stream.of(allocations).map(id -> new Vertex(id, "CANCELING", attempt)).toList());
    }

    private CompletableFuture<Void> restartRegion(List<Vertex> vertices) throws Exception {
        job.takeover.beginRestart(new Graph(vertices));
        jobMaster.mainThread.runTasks();
        CompletableFuture<Void> slotsReady = job.takeover.awaitSlots();
        jobMaster.mainThread.runTasks();
        return slotsReady;
    }

    private void offerSlot(String allocation) {
        job.takeover.onSlotOffered();
        jobMaster.allocations.add(allocation);
        jobMaster.mainThread.runTasks();
    }

    @Test
    void requestsOneSlotPerLostPartitionAndWaitsForAll() throws Exception {
        CompletableFuture<Void> slotsReady = restartJob("a1", "a2", "b1", "c1");
        offerSlot("b2");
        assertFalse(slotsReady.isDone());
        offerSlot("br");
        assertTrue(slotsReady.isDone());
        assertEquals(List.of("b", "b"), resourceManager.requestedWorkers);
    }

    @Test
    void rejectedRequestGoesToEachWorkerOnce() throws Exception {
        CompletableFuture<Void> slotsReady = restartJob("a1", "b1", "c1");
        for (String worker : List.of("b", "c")) {
            resourceManager.responses.get(worker).completeExceptionally(new Exception("no slot"));
            jobMaster.mainThread.runTasks();
        }
        assertEquals(List.of("b", "c"), resourceManager.requestedWorkers);
        assertTrue(slotsReady.isDone());
    }

    @Test
    void restartContinuesAtTimeout() throws Exception {
        CompletableFuture<Void> slotsReady = restartJob("a1", "b1", "c1");
        assertFalse(slotsReady.isDone());
        jobMaster.mainThread.delayedTasks.forEach(Runnable::run);
        assertTrue(slotsReady.isDone());
    }

    @Test
    void workerLostAfterCancellationIsTakenOver() throws Exception {
        assertTrue(restartJob("b1", "c1").isDone());
        FlinkJobHook.onWorkerLost(jobMaster);
        jobMaster.allocations.remove("b1");
        jobMaster.mainThread.runTasks();
        assertEquals(List.of("c"), resourceManager.requestedWorkers);
    }

    @Test
    void unknownResourceManagerIsNotAnError() throws Exception {
        FlinkSlotRequest.resourceManager = null;
        assertTrue(restartJob("a1", "b1", "c1").isDone());
    }

    @Test
    void stoppedSlotManagerIsNotAnError() throws Exception {
        resourceManager.isStopped = true;
        assertTrue(restartJob("a1", "b1", "c1").isDone());
    }

    @Test
    void repeatedFailuresWithoutCheckpointSuspendReserveSlots() throws Exception {
        jobMaster.allocations.add("br");
        restartJob("br", "b1", "c1");
        restartJob("br", "b1", "c1");
        assertFalse(job.takeover.isSuspended());
        restartJob("br", "b1", "c1");
        assertEquals(List.of("b1", "c1"), jobMaster.allocations);
        assertTrue(restartJob("a1", "b1", "c1").isDone());
        assertEquals(List.of(), resourceManager.requestedWorkers);
    }

    @Test
    void failuresBetweenCheckpointsDoNotSuspendReserveSlots() throws Exception {
        jobMaster.allocations.add("br");
        for (int index = 0; index < 4; index++) {
            jobMaster.checkpoint = new Object();
            restartJob("br", "b1", "c1");
        }
        assertFalse(job.takeover.isSuspended());
    }

    @Test
    void rebalanceWaitsForTheWarmUpAndIsNotRepeatedIfItMovedNothing() throws Exception {
        jobMaster.allocations.add("br");
        jobMaster.graph = new Graph(List.of(new Vertex("br"), new Vertex("b1")));
        job.takeover.onSlotOffered();
        job.rebalance.pollJob();
        jobMaster.mainThread.runTasks();
        assertEquals(0, jobMaster.restartCount);

        job.takeover.lastOfferNs -= 60_000_000_000L;
        for (int index = 0; index < 3; index++) {
            jobMaster.mainThread.runDelayedTasks();
        }
        assertEquals(1, jobMaster.restartCount);
    }

    @Test
    void regionsThatFailTogetherCountOnce() throws Exception {
        jobMaster.allocations.add("br");
        List<Vertex> vertices = Stream.of("br", "b1", "c1").map(Vertex::new).toList();
        for (int region = 0; region < vertices.size(); region++) {
            restartRegion(vertices);
        }
        assertFalse(job.takeover.isSuspended());
    }

    @Test
    void failuresInRegularSlotDoNotSuspendReserveSlots() throws Exception {
        jobMaster.allocations.add("br");
        for (int index = 0; index < 4; index++) {
            restartRegion(List.of(new Vertex("br", "RUNNING", 0), new Vertex("b1", "FAILED", index)));
        }
        assertFalse(job.takeover.isSuspended());
    }

    @Test
    void runningRegionDoesNotBlockFreeSlot() throws Exception {
        jobMaster.allocations.add("br");
        restartRegion(List.of(new Vertex("br", "RUNNING", 0), new Vertex("b1", "RUNNING", 0), new Vertex("d1")));
        assertEquals(Map.of("br", "br", "b1", "b1"), job.getSlotAssignment().allocationIdsBySubtask);
    }

    @Test
    void slotsAreListedIndependentlyOfRegionCount() throws Exception {
        List<Vertex> vertices = new ArrayList<>(List.of(new Vertex("a1"), new Vertex("a2")));
        for (int index = 2; index < 200; index++) {
            jobMaster.allocations.add("c" + index);
            vertices.add(new Vertex("c" + index));
        }
        vertices.addAll(List.of(new Vertex("b1"), new Vertex("c1")));
        vertices.forEach(region -> job.takeover.beginRestart(new Graph(vertices)));
        jobMaster.mainThread.runTasks();
        assertFalse(job.takeover.awaitSlots().isDone());
        offerSlot("b2");
        offerSlot("br");
        for (int region = 0; region < vertices.size(); region++) {
            assertTrue(job.takeover.awaitSlots().isDone());
            assertEquals("b2", job.getSlotAssignment().allocationIdsBySubtask.get("a1"));
            assertEquals("br", job.getSlotAssignment().allocationIdsBySubtask.get("a2"));
        }
        assertEquals(List.of("b", "b"), resourceManager.requestedWorkers);
        assertEquals(5, jobMaster.slotListingCount);
    }

    @Test
    void laterRestartGetsNewSlotAssignment() throws Exception {
        restartJob("b1");
        assertEquals(Map.of("b1", "b1"), job.getSlotAssignment().allocationIdsBySubtask);
        restartJob("c1");
        assertEquals(Map.of("c1", "c1"), job.getSlotAssignment().allocationIdsBySubtask);
    }

    @Test
    void errorInSlotCheckDoesNotDelayRestart() throws Exception {
        CompletableFuture<Void> slotsReady = restartJob("a1", "b1", "c1");
        offerSlot("");
        assertTrue(slotsReady.isDone());
    }
}
